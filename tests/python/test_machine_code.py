"""What the oldest NVRTC makes of the kernels, and the checks on its machine code.

`make test-old-nvrtc` installs it and nvdisasm, and names their folder in TILEWISE_TEST_OLD_NVRTC.
"""

import os
import subprocess
from pathlib import Path

import pytest

import machine_code
from test_kernel_builds import faults_in, first_of_each_kind, logs_of, logs_of_set
from tilewise import _core

FOLDER = os.environ.get("TILEWISE_TEST_OLD_NVRTC")
needs_old_nvrtc = pytest.mark.skipif(not FOLDER, reason="run by `make test-old-nvrtc`")


@pytest.fixture(autouse=True)
def _use_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "kernels"))


def listing_of(entry):
    stored = entry.read_bytes()
    cubin = entry.parents[1] / "kernel.cubin"
    cubin.write_bytes(stored[stored.index(b"\x7fELF") :])
    nvdisasm = Path(FOLDER, "nvidia/cu13/bin/nvdisasm")
    return subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)


@needs_old_nvrtc
@pytest.mark.parametrize(
    ("dim", "force", "ending"),
    [
        (128, "", "128x128x2_qreg_turns_staged2"),
        (96, "", "_dq_x64_s2122_held64_staged"),
        (128, "", "_dq_x64_s2122_held32_staged"),
        (128, "", "_dq_x64_s2122_held32_ordered_staged"),
        (256, "", "_paired_staged1"),
        (192, "", "_held192_paired_staged1"),
        # ptxas loses this one's operand without keep_until_here.
        (64, "paired=1,fused=0", "_paired_staged1"),
    ],
)
def test_operands_held_in_registers_survive(tmp_path, monkeypatch, dim, force, ending):
    monkeypatch.setenv("TILEWISE_FORCE", force)
    (log,) = logs_of(
        "bfloat16", dim, dim, choose=lambda names: [x for x in names if x.endswith(ending)]
    ).values()
    assert "serialised wgmma" not in faults_in(log), log
    (entry,) = (tmp_path / "kernels").glob("tilewise_*")
    assert machine_code.faults_in(listing_of(entry)) == []


@needs_old_nvrtc
@pytest.mark.parametrize(
    "kernels",
    [
        ("sm_80", "float16", 64, 64, ["backward"]),
        ("sm_90", "bfloat16", 64, 64, ["block_mask", "softcap", "bias", "dropout", "backward"]),
        ("sm_90", "bfloat16", 128, 128, ["float8"], 16),
        ("sm_90", "bfloat16", 128, 128, ["quantize"]),
    ],
    ids=lambda kernels: "-".join(kernels[4]),
)
def test_each_kind_of_kernel_compiles(kernels):
    assert "12.4" in next(each.detail for each in _core.components() if each.name == "nvrtc")
    for name, log in logs_of_set(_core.KernelSet(*kernels), first_of_each_kind).items():
        assert "Compiling entry function" in log, name


LOOP = """
        /*00*/  LDSM.16.M88.4 R8, [R0] ;
.L_x_0:
        /*10*/  HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
        /*20*/  {while_running} ;
        /*30*/  WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
        /*40*/  {afterwards} ;
        /*50*/  @P0 BRA `(.L_x_0) ;
        /*60*/  FMUL R8, R1, R1 ;
        /*70*/  EXIT ;
"""


@pytest.mark.parametrize(
    ("while_running", "afterwards", "faults"),
    [
        ("FMUL R12, R8, R8", "FMUL R7, R1, R1", []),
        ("NOP", "LDS.64 R10, [R0]", ["loses_held_operand"]),
        ("LDSM.16.M88.4 R8, [R0]", "NOP", ["is_overwritten_in_flight"]),
    ],
)
def test_the_checks_find_each_fault(while_running, afterwards, faults):
    listing = LOOP.format(while_running=while_running, afterwards=afterwards)
    assert machine_code.faults_in(listing) == faults
