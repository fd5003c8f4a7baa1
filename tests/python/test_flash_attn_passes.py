"""flash-attn's separate passes, called as the ring-attention libraries call them."""

import inspect
import math

import pytest
import torch

import gradient_oracle
import oracle
import tilewise
from inputs import Maker
from tilewise.flash_attn import flash_attn_interface as interface
from training import for_oracle, named, random_d_out

SCORING = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
BACKWARD = "dout q k v out softmax_lse dq dk dv"
PLAIN = (0.0, 0.125, False, -1, -1, 0.0, None)


def backward(d_out, tensors, out, lse, scoring=PLAIN, rng_state=None, lengths=()):
    found = [torch.full_like(tensor, math.nan) for tensor in tensors]
    run = interface._flash_attn_varlen_backward if lengths else interface._flash_attn_backward
    run(d_out, *tensors, out, lse, *found, *lengths, *scoring, False, rng_state)
    return named(found)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("forward", f"q k v {SCORING} return_softmax"),
        ("backward", f"{BACKWARD} {SCORING} deterministic rng_state"),
        (
            "varlen_forward",
            f"q k v {LENGTHS} {SCORING} return_softmax "
            "block_table leftpad_k seqused_k zero_tensors",
        ),
        ("varlen_backward", f"{BACKWARD} {LENGTHS} {SCORING} deterministic rng_state zero_tensors"),
    ],
)
def test_inspection_finds_flash_attns_names(name, parameters):
    function = getattr(interface, f"_flash_attn_{name}")
    assert inspect.getfullargspec(function).args == parameters.split()


@pytest.mark.parametrize("packed", [False, True])
def test_every_option_in_both_passes(make, packed):
    tensors = make.qkv(70, 40, batch=None if packed else 2, heads=4, kv_heads=2)
    slopes = make.normal(4, dtype=torch.float32).abs() / 8
    scoring = (0.25, 0.2, True, 9, -1, 2.0, slopes)
    options = {"scale": 0.2, "causal": True, "window": (9, None), "softcap": 2.0}
    arguments = named(tensors, dropout=0.25, alibi_slopes=slopes, **options)
    forward, lengths = interface._flash_attn_forward, ()
    if packed:
        forward = interface._flash_attn_varlen_forward
        lengths = (make.offsets([45, 25]), make.offsets([10, 30]), 45, 30)
        arguments |= {"q_offsets": lengths[0], "k_offsets": lengths[1]}
    out, lse, _, rng_state = forward(*tensors, *lengths, *scoring, False)
    arguments = for_oracle(arguments, rng_state[0].item())
    oracle.Expectation(**arguments).check(out, lse)

    d_out = random_d_out(make, arguments)
    expectation = gradient_oracle.Expectation(arguments, d_out, wanted="qkv")
    assert lse.isinf().any()
    for marked in (lse, lse.nan_to_num(neginf=math.inf)):
        expectation.check(backward(d_out, tensors, out, marked, scoring, rng_state, lengths))


@pytest.mark.parametrize("offset", [0, 1000])
def test_backward_takes_a_merged_output_and_lse(make, offset):
    """An offset of 1,000 on every score makes the LSE huge, though no row is one-hot."""
    q, k, v = tensors = make.qkv(60, 90, batch=2, heads=4, kv_heads=2)
    q[..., 0], k[..., 0] = 8, offset
    blocks = [(q, k[:, keys], v[:, keys]) for keys in (slice(50), slice(50, None))]
    parts = [interface._flash_attn_forward(*block, *PLAIN, False)[:2] for block in blocks]
    out, lse = tilewise.merge(*parts)
    d_out = random_d_out(make, named(tensors))
    first, second = (backward(d_out, block, out.float(), lse) for block in blocks)
    found = {name: torch.cat([first[name], second[name]], 1) for name in "kv"}
    if not offset:  # with it, dQ is the rounding error of terms that cancel
        found["q"] = first["q"] + second["q"]
    gradient_oracle.Expectation(named(tensors), d_out, wanted=list(found)).check(found)


def test_used_lengths_with_and_without_pages(make):
    q, k, v = make.qkv(12, 32, batch=None, heads=2)
    offsets, used = (make.offsets([5, 7]), make.offsets([16, 16])), make.integers([9, 14])
    options = {"q_offsets": offsets[0], "k_offsets": offsets[1], "key_lengths": used}

    def run(k, v, **more):
        call = (q, k, v, *offsets, 7, 16, *PLAIN)
        return interface._flash_attn_varlen_forward(*call, seqused_k=used, **more)[:2]

    oracle.Expectation(q, k, v, **options).check(*run(k, v))
    pages, table = (x.view(4, 8, 2, 64) for x in (k, v)), make.integers([[0, 1], [2, 3]])
    unpadded = torch.arange(32, device=q.device) % 16 >= 3
    found = run(*pages, block_table=table, leftpad_k=make.integers([3, 3]))
    oracle.Expectation(q, k, v, mask=unpadded, **options).check(*found)


def test_refusals_write_nothing():
    make = Maker("cpu", torch.float32)
    q, k, v = tensors = make.qkv(4, 6)
    out, lse, _, _ = interface._flash_attn_forward(*tensors, *PLAIN, False)
    dropping = (0.5, *PLAIN[1:])
    with pytest.raises(ValueError, match="rng_state is None"):
        backward(out, tensors, out, lse, dropping)
    with pytest.raises(ValueError, match=r"softmax_lse has shape \(1, 4, 1\)"):
        backward(out, tensors, out, lse.mT)
    with pytest.raises(NotImplementedError, match="return_softmax with a dropout_p"):
        interface._flash_attn_forward(*tensors, *dropping, True)
    packed = (q[0], k[0], v[0], make.offsets([4]), make.offsets([6]), 4, 6)
    with pytest.raises(NotImplementedError, match="leftpad_k needs a block_table"):
        interface._flash_attn_varlen_forward(*packed, *PLAIN, leftpad_k=make.integers([1]))
    dq = torch.zeros_like(q)
    with pytest.raises(ValueError, match="dk has shape"):
        interface._flash_attn_backward(out, *tensors, out, lse, dq, q, None, *PLAIN, False)
    assert not dq.any()
