"""Import this before vLLM. It makes the CUDA wheel run on the CPU, and keeps it on loopback.

vLLM's CPU worker replaces parts of PyTorch, so these tests run only when asked for, by themselves.
"""

import os

import pytest


def require_vllm():
    if "TILEWISE_TEST_VLLM" not in os.environ:
        pytest.skip("needs vLLM; run `make test-vllm`", allow_module_level=True)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_TARGET_DEVICE="cpu",
        # vLLM builds its batches and samples in Triton kernels, which the interpreter can run.
        # It accepts a Triton without a driver only while every GPU is hidden.
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
