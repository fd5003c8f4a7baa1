"""Low-precision gradients on the activations of pretrained GPT-2, whose scores are peaked.

With no network, TILEWISE_TEST_ACTIVATIONS names a file from bench/capture_activations.py.
"""

import os
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import gradient_oracle
import paths
from inputs import Maker
from training import gradients, named

GIVEN_FILE = os.environ.get("TILEWISE_TEST_ACTIVATIONS")
pytestmark = [] if GIVEN_FILE else [pytest.mark.pretrained]


@pytest.fixture(scope="module")
def activations(tmp_path_factory):
    file = GIVEN_FILE
    if not file:
        file = str(tmp_path_factory.mktemp("activations") / "gpt2.npz")
        script = str(Path(__file__).parents[2] / "bench" / "capture_activations.py")
        with mock.patch("sys.argv", [script, file]):
            runpy.run_path(script, run_name="__main__")
    with np.load(file) as arrays:
        return [torch.from_numpy(arrays[name])[None] for name in "qkv"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=paths.name_of)
def test_each_layer_meets_the_rule(activations, device, dtype):
    for layer in range(activations[0].shape[2]):
        qkv = [tensor[:, :, [layer]].to(device, dtype) for tensor in activations]
        arguments = named(qkv, causal=True)
        d_out = Maker(device, dtype, seed=layer).normal(*qkv[0].shape)
        expectation = gradient_oracle.Expectation(arguments, d_out)
        for deterministic in (False, True):
            expectation.check(gradients(arguments | {"deterministic": deterministic}, d_out))
