"""Seeded random combinations of shapes, layouts and options, against the oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import paths
import tilewise
from inputs import Maker
from random_calls import FEATURES, Family, build, cases, families


def check(case, device):
    make = Maker(device, case.family.dtype, seed=case.seed)

    def draw():
        tensors, options = build(case, make)
        out, lse = tilewise.attention(*tensors, return_lse=True, **options)
        return out, lse, oracle.Expectation(*tensors, **options)

    oracle.check_enough_rows(draw)


@pytest.mark.parametrize("cpu_path", paths.as_parameters(paths.CPU_PATHS))
@settings(max_examples=100)
@given(case=families().flatmap(lambda family: cases(family, paths.CPU_DTYPES)))
def test_any_call_on_the_cpu(cpu_path, case):
    with cpu_path.forced():
        check(case, "cpu")


# Each family costs compilations, so the GPU takes a fixed list of them.
EVERY_PATH = [Family(torch.bfloat16, 128, 128), Family(torch.float16, 64, 64, FEATURES)]
CHOSEN_PATH = [
    Family(torch.bfloat16, 64, 64),
    Family(torch.bfloat16, 64, 64, ("bias",)),
    Family(torch.bfloat16, 64, 64, ("mask",)),
    Family(torch.bfloat16, 256, 256),
    Family(torch.bfloat16, 192, 128, ("softcap", "sinks")),
    Family(torch.float16, 80, 80, ("alibi_slopes",)),
    Family(torch.float16, 33, 250, ("bias", "mask")),
    Family(torch.bfloat16, 1, 7),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu_path", "family"),
    [(path, family) for path in paths.GPU_PATHS for family in EVERY_PATH]
    + [(paths.Path("cuda"), family) for family in CHOSEN_PATH],
    ids=str,
)
@settings(max_examples=25)
@given(data=st.data())
def test_any_call_on_the_gpu(gpu_path, family, data):
    extra_dtype = torch.float32 if family.dtype == torch.float16 else family.dtype
    with gpu_path.forced():
        check(data.draw(cases(family, [extra_dtype])), gpu_path.device)
