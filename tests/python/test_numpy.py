import numpy as np
import pytest
import torch

import oracle
import tilewise
from inputs import Maker, run_python


def read_only(array):
    array.flags.writeable = False
    return array


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def off_alignment(array):
    records = np.zeros(array.shape, [("gap", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "arrange", [read_only, reversed_in_memory, np.asfortranarray, off_alignment, byte_swapped]
)
def test_arrays_in_any_memory(dtype, arrange):
    make = Maker("cpu", dtype)
    tensors = dict(zip("qkv", make.qkv(70, 90, batch=None, heads=4, kv_heads=2), strict=True)) | {
        "q_offsets": make.offsets([30, 40]),
        "k_offsets": make.offsets([50, 40], torch.int64),
        "key_lengths": make.integers([45, 40]),
        "bias": make.normal(4, 70, 90),
        "mask": make.coin(70, 90),
        "alibi_slopes": make.normal(2, 4).abs() / 8,
        "sinks": make.normal(4),
    }
    arrays = {name: arrange(tensor.numpy().copy()) for name, tensor in tensors.items()}
    result = tilewise.attention(**arrays, causal=True, return_lse=True)
    expectation = oracle.Expectation(**tensors, causal=True)
    expectation.check(*map(torch.from_numpy, result))
    expectation.check(*map(torch.from_numpy, tilewise.merge(tuple(map(arrange, result)))))


def test_numpy_scalars_are_numbers():
    q, k, v = (tensor.numpy() for tensor in Maker("cpu", torch.float32).qkv(9, 9))
    out = tilewise.attention(q, k, v, scale=np.float32(0.5), window=(np.int64(2), np.int32(0)))
    assert np.array_equal(out, tilewise.attention(q, k, v, scale=0.5, window=(2, 0)))


@pytest.mark.parametrize("dtype", ["uint8", "complex64", "longdouble", "datetime64[s]", "object"])
def test_other_types_are_named(dtype):
    q = np.zeros((1, 2, 1, 4), dtype)
    with pytest.raises(TypeError, match="q has dtype"):
        tilewise.attention(q, q, q)


def test_pytorch_is_never_imported():
    program = """
        import sys
        import numpy as np
        from tilewise import *

        q = np.zeros((1, 1, 1, 4), np.float32)
        v = np.arange(3, dtype=np.float32).repeat(4).reshape(1, 3, 1, 4)
        out, lse = merge(attention(q, v, v, return_lse=True))
        print(type(out).__name__, out.ravel().tolist(), "torch" in sys.modules)
    """
    assert run_python(program) == "ndarray [1.0, 1.0, 1.0, 1.0] False"
