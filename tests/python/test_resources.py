"""Memory, threads and the GIL on the CPU."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewise
from inputs import Maker, run_python
from tilewise import _core


def extra_kibibytes(length):
    program = """
        import re, sys
        from pathlib import Path
        import numpy as np
        import tilewise

        def status(name):
            return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        q = np.ones((1, int(sys.argv[1]), 1, 64), np.float32)
        before = status("VmRSS")
        out = tilewise.attention(q, q, q, causal=True)
        print(status("VmHWM") - before - out.nbytes // 1024)
    """
    return int(run_python(program, length, OMP_NUM_THREADS="2"))


def test_extra_memory_is_at_most_linear_in_the_length():
    assert extra_kibibytes(20_480) <= 10 * extra_kibibytes(2_048)


@pytest.mark.parametrize("imports", ["torch, tilewise", "tilewise, torch"])
def test_pytorch_and_tilewise_share_one_pool_of_threads(imports):
    program = f"""
        import os, re
        from pathlib import Path
        import {imports}

        def threads():
            return len(os.listdir("/proc/self/task"))

        q = torch.ones(1, 64, 8, 8).repeat(1, 4, 1, 1)
        torch.set_num_threads(1)
        alone = threads()
        tilewise.attention(q, q, q)
        assert threads() == alone, "one thread was asked for"

        torch.set_num_threads(3)
        idle = threads()
        tilewise.attention(q, q, q)
        assert threads() == idle + 2, "three threads were asked for"
        torch.ones(1 << 22).exp()
        assert threads() == idle + 2, "PyTorch started a second pool"

        maps = Path("/proc/self/maps").read_text()
        print(len(set(re.findall(r"\\S*/lib[gi]?omp[^/\\s]*", maps))))
    """
    assert run_python(program) == "1"


def test_other_threads_run_during_a_call():
    q, k, v = Maker("cpu", torch.float32).qkv(4096, 4096, heads=4)
    calls = _core.call_count()
    worker = threading.Thread(target=tilewise.attention, args=(q, k, v))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the worker now keeps the GIL until it gives it up
    try:
        worker.start()
        # Allocating the output may give the GIL up too, so look until the call has ended.
        seen_inside = False
        while _core.call_count() == calls and worker.is_alive():
            frame = sys._current_frames().get(worker.ident)
            seen_inside |= frame is not None and frame.f_code.co_name == "attention"
            worker.join(0.001)
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert seen_inside


def test_calls_from_many_threads(make):
    problems = [make.qkv(100 + 30 * index, 300, heads=2) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda tensors: tilewise.attention(*tensors), problems))
    for tensors, out in zip(problems, outs, strict=True):
        assert torch.equal(out, tilewise.attention(*tensors))
