"""A bad argument gives an error that names it, what was given and what is accepted."""

import ctypes
import math

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import tilewise
from inputs import Maker
from tilewise import _core, _torch

make = Maker("cpu", torch.float32)
zeros = torch.zeros
BATCHED = dict(zip("qkv", make.qkv(3, 5, batch=2, heads=4, kv_heads=2, dim=8), strict=True))
PACKED = {name: tensor.flatten(0, 1) for name, tensor in BATCHED.items()} | {
    "q_offsets": make.offsets([3, 3]),
    "k_offsets": make.offsets([5, 5]),
}


def refused(base, changes, error, message):
    calls = _core.call_count()
    with pytest.raises(error, match=message):
        tilewise.attention(**(base | changes))
    assert _core.call_count() == calls


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(3, 4, 8)}, r"q has shape \(3, 4, 8\).*4 dimensions"),
        ({"q": zeros(()), "return_lse": True}, r"q has shape \(\)"),
        ({"q": zeros(1, 2, 3, 4, 8)}, "q has 5 dimensions"),
        ({"k": zeros(2, 5, 2, 7)}, r"k has shape \(2, 5, 2, 7\).*\(2, 5, 2, 8\)"),
        ({"k": zeros(1, 5, 2, 8)}, r"k has shape \(1, 5, 2, 8\)"),
        ({"v": zeros(2, 4, 2, 8)}, r"v has shape \(2, 4, 2, 8\)"),
        ({"v": zeros(2, 5, 2, 513)}, "v has head dimension 513.*512"),
        ({"q": zeros(2, 3, 3, 8)}, "q has 3 heads and k has 2"),
        ({"bias": zeros(3, 4)}, r"bias has shape \(3, 4\).*\(2, 4, 3, 5\)"),
        ({"mask": zeros(2, 3, 5).bool()}, r"mask has shape \(2, 3, 5\)"),
        ({"alibi_slopes": zeros(2)}, r"alibi_slopes has shape \(2\)"),
        ({"sinks": zeros(2, 4)}, r"sinks has shape \(2, 4\)"),
        ({"key_lengths": make.integers([1])}, r"key_lengths has shape \(1\)"),
        ({"key_lengths": make.integers([1, 6])}, r"key_lengths\[1\] is 6.*0 to 5"),
        ({"key_lengths": make.integers([-1, 2])}, r"key_lengths\[0\] is -1"),
        ({"window": (-1, 0)}, "window's left size is -1"),
        ({"window": (0, -(10**30))}, "window's right size is -"),
        ({"scale": math.nan}, "scale is nan"),
        ({"softcap": 0}, "softcap is 0.*positive"),
        ({"k": zeros(2, 5, 2, 8, device="meta")}, "k .*(cpu or cuda)"),
        ({"q": BATCHED["q"].to("meta")}, "k is on device cpu; expected meta"),
        ({"bias": zeros(3, 5).to_sparse()}, "bias must be a dense tensor"),
    ],
)
def test_wrong_values(changes, message):
    refused(BATCHED, changes, ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [[1.0]]}, "q is a list.*torch.Tensor or a numpy.ndarray"),
        ({"k": None}, "k is a NoneType"),
        ({"v": np.zeros((2, 5, 2, 8), np.float32)}, "v is a ndarray.*torch.Tensor"),
        ({"q": BATCHED["q"].int()}, "q has dtype int32"),
        ({"k": BATCHED["k"].half()}, "k has dtype float16.*float32"),
        ({"v": BATCHED["v"].to(torch.complex64)}, "v has dtype torch.complex64"),
        ({"mask": zeros(3, 5)}, "mask has dtype float32.*bool"),
        ({"bias": zeros(3, 5).bool()}, "bias has dtype bool"),
        ({"key_lengths": zeros(2)}, "key_lengths has dtype float32.*int32"),
        ({"key_lengths": [5, 5]}, "key_lengths is a list"),
        ({"window": 3}, "window is 3.*pair"),
        ({"window": (1, 2, 3)}, r"window is \(1, 2, 3\)"),
        ({"window": (1.5, 0)}, r"window is \(1.5, 0\)"),
        ({"scale": "1"}, "scale is a str"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale is a tensor"),
        ({"causal": zeros(3, 5).bool()}, "causal is a tensor"),
    ],
)
def test_wrong_types(changes, message):
    refused(BATCHED, changes, TypeError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_offsets": None}, "q_offsets was given alone"),
        ({"q": BATCHED["q"]}, "with offsets, expected 3 dimensions"),
        ({"q_offsets": make.integers([1, 3, 6])}, "q_offsets starts at 1"),
        ({"q_offsets": make.integers([0, 7, 6])}, "q_offsets decreases from 7 to 6"),
        ({"k_offsets": make.integers([0, 5, 11])}, "k_offsets ends at 11.*10"),
        ({"k_offsets": make.integers([0, 10])}, r"k_offsets has shape \(2\)"),
    ],
)
def test_wrong_offsets(changes, message):
    refused(PACKED, changes, ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": torch.tensor(0.5)}, "scale is a tensor; it must be a number or None"),
        ({"softcap": torch.tensor(0.5)}, "softcap is a tensor; it must be a number or None"),
        ({"dropout": torch.tensor(0.5)}, "dropout is a tensor; it must be a number"),
        ({"scale": "1"}, "scale is a str"),
        ({"window": (1.5, 0)}, r"window is \(1.5, 0\)"),
    ],
)
def test_a_transformed_call_refuses_what_an_eager_one_does(changes, message):
    refused(BATCHED, changes, TypeError, message)
    run = torch.func.grad(lambda q: tilewise.attention(**(BATCHED | changes | {"q": q})).sum())
    with pytest.raises(TypeError, match=message):
        run(BATCHED["q"])


def test_arrays_whose_values_are_not_their_meaning():
    refused(BATCHED, {"bias": causal_lower_right(3, 5)}, TypeError, "CausalBias.*causal=True")
    arrays = {name: tensor.numpy() for name, tensor in BATCHED.items()}
    refused(arrays, {"k": np.ma.masked_less(arrays["k"], 0)}, TypeError, "MaskedArray")


@pytest.fixture
def label_as_gpu(monkeypatch):
    """Makes the CPU tensors added to a list arrive as cuda:0, through a wrapped DLPack table."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    python = ctypes.pythonapi
    name, pointer = b"dlpack_exchange_api", ctypes.c_void_p
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)
    borrower = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, pointer)
    real = unwrap(("PyCapsule_GetPointer", python))(_torch.LIBRARY.exchange_api, name)
    table = (pointer * 7)(*(pointer * 7).from_address(real))
    real_borrow, labelled = borrower(table[5]), []

    @borrower
    def borrow(tensor, description):
        status = real_borrow(tensor, description)
        if any(tensor is other for other in labelled):
            ctypes.c_int32.from_address(description + 8).value = 2
        return status

    def empty(neighbour, *arguments, allocate=_torch.LIBRARY.empty):
        array = allocate(neighbour, *arguments)
        if any(neighbour is other for other in labelled):
            labelled.append(array)
        return array

    default_stream = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    table[5], table[6] = ctypes.cast(borrow, pointer), ctypes.cast(default_stream, pointer)
    capsule = wrap(("PyCapsule_New", python))(ctypes.addressof(table), name, None)
    library = _torch.LIBRARY._replace(exchange_api=capsule, empty=empty)
    monkeypatch.setattr(_torch, "LIBRARY", library)
    yield labelled  # noqa: PT022 (the frame keeps the table and its callbacks alive)


def test_mixed_devices(label_as_gpu):
    label_as_gpu.append(BATCHED["k"])
    refused(BATCHED, {}, ValueError, "k is on device cuda:0; expected cpu")


def test_float64_on_a_gpu(label_as_gpu):
    doubles = {name: tensor.double() for name, tensor in BATCHED.items()}
    label_as_gpu.extend(doubles.values())
    refused(doubles, {}, TypeError, "q has dtype float64; expected float16, .*float32.* on cuda:0")


def test_a_missing_driver(label_as_gpu):
    halves = {name: tensor.half() for name, tensor in BATCHED.items()}
    label_as_gpu.extend(halves.values())
    refused(halves, {}, RuntimeError, "driver")
