"""Attention from its definition, sharing nothing with the library, and the accuracy rule."""

import math
from itertools import pairwise

import torch


def attention(q, k, v, *, dtype=torch.float64, q_offsets=None, k_offsets=None, **options):
    """Returns (out, lse), with every step rounded to `dtype`. Options are tilewise.attention's,
    but in place of `dropout`, `gains` multiply the weights after the softmax."""
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q_offsets is None:
        return _batched(q, k, v, **options)

    out = q.new_zeros(len(q), q.shape[1], v.shape[2])
    lse = q.new_full((q.shape[1], len(q)), -math.inf)
    spans = zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True)
    for index, (q_span, k_span) in enumerate(spans):
        rows, keys = slice(*q_span), slice(*k_span)
        own = dict(options)
        for name in ("bias", "mask", "gains"):
            if own.get(name) is not None:
                own[name] = own[name].expand(q.shape[1], len(q), len(k))[:, rows, keys]
        if own.get("block_mask") is not None:
            blocks = own["block_mask"]
            own["block_mask"] = blocks[index] if blocks.ndim == 4 and len(blocks) > 1 else blocks
        if own.get("key_lengths") is not None:
            own["key_lengths"] = own["key_lengths"][index : index + 1]
        if own.get("alibi_slopes") is not None and own["alibi_slopes"].ndim == 2:
            own["alibi_slopes"] = own["alibi_slopes"][index]
        own_out, own_lse = _batched(q[None, rows], k[None, keys], v[None, keys], **own)
        out[rows], lse[:, rows] = own_out[0], own_lse[0]
    return out, lse


def _batched(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=None,
    key_lengths=None,
    bias=None,
    mask=None,
    block_mask=None,
    block_size=128,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    gains=None,
):
    batch, queries, heads, dim = q.shape
    keys, group = k.shape[1], heads // max(k.shape[2], 1)
    k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)

    key = torch.arange(keys, device=q.device)
    query = torch.arange(queries, device=q.device)[:, None]
    length = key.new_full((batch,), keys) if key_lengths is None else key_lengths.long()
    length = length.view(batch, 1, 1, 1)
    distance = key - (query + length - queries)
    exists = key < length
    left, right = window or (None, None)
    visible = exists
    if causal:
        visible = visible & (distance <= 0)
    if left is not None:
        visible = visible & (distance >= -min(left, 2**62))
    if right is not None:
        visible = visible & (distance <= min(right, 2**62))
    if mask is not None:
        visible = visible & mask
    if block_mask is not None:
        down, across = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        visible = visible & block_mask[..., query // down, key // across]

    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * distance.abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    scores = scores.masked_fill(~visible, -math.inf)

    sink = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
    logits = torch.cat([scores, sink.view(heads, 1, 1).expand(batch, heads, queries, 1)], dim=-1)
    sees_nothing = (logits == -math.inf).all(dim=-1, keepdim=True)
    logits = logits.masked_fill(sees_nothing, 0)  # or the row's gradients would be NaN
    weights = logits.softmax(dim=-1).masked_fill(sees_nothing, 0)[..., :keys]
    if gains is not None:
        weights = (weights * gains).to(q.dtype)
    values = v.transpose(1, 2).masked_fill(~exists.transpose(2, 3), 0)
    lse = logits.logsumexp(dim=-1).masked_fill(sees_nothing[..., 0], -math.inf)
    return (weights @ values).transpose(1, 2), lse


def relative_error(actual, exact, fallback_norm=1.0):
    norm = exact.double().norm().item()
    return (actual.double() - exact.double()).norm().item() / (norm or fallback_norm or 1.0)


def allowed_error(dtype, standard_error):
    """Twice the error of standard attention in the same type, or two units of its rounding."""
    if dtype == torch.float64:
        return 1e-12
    unit = torch.finfo(dtype).eps / 2
    # Standard attention overflows on some finite inputs; that must not excuse anything.
    return max(2 * standard_error if math.isfinite(standard_error) else 0, 2 * unit)


def assert_within_rule(actual, exact, standard, fallback_norm=1.0):
    assert actual.shape == exact.shape
    error = relative_error(actual, exact, fallback_norm)
    allowed = allowed_error(standard.dtype, relative_error(standard, exact, fallback_norm))
    assert error <= allowed


def assert_lse_within_rule(actual, exact, standard):
    """An LSE is a logarithm and may be near 0, so the rule measures it with 1 added to its size."""
    assert actual.dtype == (torch.float64 if standard.dtype == torch.float64 else torch.float32)
    assert actual.shape == exact.shape
    seen = exact != -math.inf
    assert torch.equal(actual != -math.inf, seen)
    size = 1 + exact[seen].abs()
    actual_gap, standard_gap = (lse[seen].double() - exact[seen] for lse in (actual, standard))
    allowed = allowed_error(standard.dtype, relative_error(size + standard_gap, size))
    assert relative_error(size + actual_gap, size) <= allowed


class Expectation:
    """What one call must return."""

    def __init__(self, q, k, v, **options):
        self.out, self.lse = attention(q, k, v, **options)
        self.standard_out, self.standard_lse = attention(q, k, v, dtype=q.dtype, **options)
        self.value_norm = v.double().nan_to_num(0, 0, 0).norm().item()

    def check(self, out, lse=None):
        assert out.dtype == self.standard_out.dtype
        assert_within_rule(out, self.out, self.standard_out, self.value_norm)
        assert not out[(self.lse == -math.inf).transpose(-1, -2)].any()
        if lse is not None:
            assert_lse_within_rule(lse, self.lse, self.standard_lse)


# An error norm over a handful of numbers is mostly luck, so a small case is drawn many times.
ENOUGH_ROWS = 64


def check_enough_rows(draw):
    """`draw` makes one call on new values, and returns (out, lse, Expectation)."""
    calls, rows = [], 0
    while rows < ENOUGH_ROWS:
        calls.append(draw())
        exact = calls[-1][2].out
        # A row that sees no key adds no evidence, and some cases have no other rows.
        rows += max(exact.any(dim=-1).sum().item(), 8 * (not exact.any()))
    check_together(calls)


def check_together(calls):
    """The rule, on the joined results of calls of one shape. Each is (out, lse, Expectation)."""
    outs, lses = [], []
    for out, lse, expected in calls:
        assert out.dtype == expected.standard_out.dtype
        assert not out[(expected.lse == -math.inf).mT].any()
        outs.append((out, expected.out, expected.standard_out))
        lses.append((lse, expected.lse, expected.standard_lse))
    assert_within_rule(*map(torch.stack, zip(*outs, strict=True)))
    assert_lse_within_rule(*map(torch.stack, zip(*lses, strict=True)))
