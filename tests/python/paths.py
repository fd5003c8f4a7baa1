"""The code paths that tests force in turn."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from tilewise import _core

# What the whole run forces, such as "architecture=80,shared_kib=99". Paths add to it.
FORCED_FOR_ALL = os.environ.get("TILEWISE_FORCE", "")
TAKES_HOPPER_SCHEDULE = "architecture=" not in FORCED_FOR_ALL and (
    not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0)
)


@dataclass(frozen=True)
class Path:
    device: str
    force: str = ""
    instruction_set: str = ""
    splitter: str = "splits"  # the setting that says into how many shares keys are cut

    @property
    def dtypes(self):
        """Every GPU type costs a compilation on every path, so most GPU tests take only one."""
        return [torch.bfloat16] if self.device == "cuda" else CPU_DTYPES

    @contextmanager
    def forced(self, splits=None):
        force = [entry for entry in f"{self.force},{FORCED_FOR_ALL}".split(",") if entry]
        if splits is not None:
            force = [entry for entry in force if self.splitter not in entry]
            force.append(f"{self.splitter}={splits}")
        settings = {"TILEWISE_FORCE": ",".join(force), "TILEWISE_CPU_ISA": self.instruction_set}
        with mock.patch.dict(os.environ, settings):
            for name, value in settings.items():
                if not value:
                    del os.environ[name]
            yield

    def __str__(self):
        return "-".join(filter(None, [self.device, self.instruction_set, self.force]))


CPU_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Each instruction set, and why this processor cannot run it.
INSTRUCTION_SETS = {
    part.name: None if part.available else part.detail
    for part in _core.components()
    if part.backend == "cpu"
}

CPU_PATHS = [Path("cpu", instruction_set=name) for name in INSTRUCTION_SETS]
CPU_PATHS.append(Path("cpu", "splits=3"))
HOPPER_TILES = ["warpgroups=1", "warpgroups=2", "warpgroups=3", "tile_keys=64"]
WARP_TILES = ["row_tiles=1,tall=1", "tile_keys=16"]
GPU_PATHS = [
    Path("cuda", force)
    for force in [
        "",
        "splits=3",
        "gather=1",
        "pack=0",
        "pack=1",
        *(HOPPER_TILES if TAKES_HOPPER_SCHEDULE else WARP_TILES),
    ]
]
# Splitting keys and packing heads change how the forward pass writes what backward reads.
BACKWARD_CPU_PATHS = [
    *CPU_PATHS[:-1],
    Path("cpu", "splits=3,cpu_shares=3,cpu_tile_keys=64,cpu_block_panels=1"),
]
HOPPER_PASSES = [
    "fused=1,spare=130,ordered=0,query_splits=2",
    "fused=0,spare=130,group_parts=2,query_splits=3",
    "fused=0,paired=1",
]
BACKWARD_GPU_PATHS = [
    Path("cuda", force)
    for force in [
        "fused=1,group_parts=1,ordered=0",
        "fused=0,group_parts=1",
        "fused=1,gather=1",
        "fused=0,dq_columns=32,dk_columns=32",
        "fused=1,splits=3,pack=1,ordered=1",
        *(HOPPER_PASSES if TAKES_HOPPER_SCHEDULE else ["fused=1,grid=4,stages=1", "grid=6"]),
    ]
]
BACKWARD_PATHS = BACKWARD_CPU_PATHS + BACKWARD_GPU_PATHS
PAGED_GPU_PATHS = [
    Path("cuda", force, splitter="teams")
    for force in ["", "decode_rows=0", "decode_rows=0,shared_rows=0", "gather=1", "teams=3"]
]
PAGED_PATHS = CPU_PATHS + PAGED_GPU_PATHS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def is_runnable(path):
    return INSTRUCTION_SETS.get(path.instruction_set) is None


def runnable_paths(device, among=CPU_PATHS + GPU_PATHS):
    return [path for path in among if path.device == device and is_runnable(path)]


def marks_of(path):
    if path.device == "cuda":
        return [pytest.mark.gpu]
    if is_runnable(path):
        return []
    return [pytest.mark.skip(reason=INSTRUCTION_SETS[path.instruction_set])]


def as_parameters(among):
    return [pytest.param(path, id=str(path), marks=marks_of(path)) for path in among]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")
