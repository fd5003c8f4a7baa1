"""One rank's work in the two passes. Keys and values go round the ring; queries stay."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewise import _torch
from tilewise._call import Inputs, Options
from tilewise.distributed._group import Arrival
from tilewise.distributed._zigzag import UNBOUNDED, pieces_of


class Ring(Protocol):
    rank: int
    size: int

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival: ...


class Results(NamedTuple):
    """What backward needs, in the kernels' types."""

    out: Tensor
    #: (batch, heads, queries, 2): each row's maximum and sum over the whole sequence.
    state: Tensor

    def out_and_lse(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """As `tilewise.attention` gives them for inputs of this type."""
        lse = self.state[..., 0] + self.state[..., 1].log()
        return self.out.to(dtype), lse.to(torch.promote_types(dtype, torch.float32))


class _Call(NamedTuple):
    queries: slice
    keys: slice
    inputs: Inputs
    options: Options


#: Rows of a shard, and what one call adds to their gradients.
_Share = tuple[slice, Sequence[Tensor]]


def forward(ring: Ring, inputs: Inputs, options: Options) -> Results:
    """`options.window` counts in the whole sequence, and stands in for `causal` too."""
    joint = _JointAttention(inputs.q, inputs.v.shape[-1])
    for calls in _steps(ring, inputs, options):
        for call in calls:
            out, _, state = _torch.attention(call.inputs, call.options, False, True)
            joint.add(call.queries, out, state)
    return joint.finish(_torch.dtype_for_some_keys(inputs.q))


def backward(
    ring: Ring,
    inputs: Inputs,
    options: Options,
    wanted: Sequence[bool],
    results: Results,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> list[Tensor | None]:
    """The gradients of q, k and v that are wanted."""
    d_out = d_out.to(results.out.dtype).contiguous()
    d_lse = None if d_lse is None else d_lse.to(results.state.dtype)
    dq_sums = [_wide_zeros(inputs.q)] if wanted[0] else []
    travellers = [x for x, is_wanted in zip(inputs[1:3], wanted[1:], strict=True) if is_wanted]
    fields = (*wanted, *(False,) * (len(inputs) - len(wanted)))

    def shares_of(calls: list[_Call]) -> list[_Share]:
        shares: list[_Share] = []
        for call in calls:
            rows = call.queries
            saved = results.out[:, rows], results.state[:, :, rows]
            d_results = d_out[:, rows], None if d_lse is None else d_lse[:, :, rows]
            d = _torch.attention_backward(call.inputs, call.options, fields, *saved, *d_results)
            if d.q is not None:
                dq_sums[0][:, rows].add_(d.q)
            shares.append((call.keys, [x for x in (d.k, d.v) if x is not None]))
        return shares

    # The sums of dK and dV follow their keys a step behind, and so travel during the next kernels.
    # They start at the rank after their owner, whose own shares wait for them to come round.
    steps = _steps(ring, inputs, options)
    own_shares = shares_of(next(steps))
    arrival: Arrival | None = None

    def sums_with(shares: list[_Share]) -> Sequence[Tensor]:
        sums = arrival() if arrival else [_wide_zeros(x) for x in travellers]
        for keys, gradients in shares:
            for total, gradient in zip(sums, gradients, strict=True):
                total[:, keys].add_(gradient)
        return sums

    for calls in steps:
        if travellers:
            arrival = ring.pass_on(sums_with(shares_of(calls)))
        else:
            shares_of(calls)
    found = iter((*dq_sums, *sums_with(own_shares)))
    return [next(found).to(inputs.q.dtype) if is_wanted else None for is_wanted in wanted]


def _steps(ring: Ring, inputs: Inputs, options: Options) -> Iterator[list[_Call]]:
    """The calls on each rank's keys in turn, its own first. The next keys travel meanwhile."""
    dtype, window = _torch.dtype_for_some_keys(inputs.q), options.window or UNBOUNDED
    q = inputs.q.to(dtype)
    held: Sequence[Tensor] = inputs.k.contiguous(), inputs.v.contiguous()
    for step in range(ring.size):
        arrival = ring.pass_on(held) if step + 1 < ring.size else None
        owner = (ring.rank - step) % ring.size
        pieces = pieces_of(ring.rank, owner, ring.size, q.shape[1], inputs.k.shape[1], window)
        k, v = (x.to(dtype) for x in held)
        yield [
            _Call(
                rows, keys, Inputs(q[:, rows], k[:, keys], v[:, keys]), options._replace(window=own)
            )
            for rows, keys, own in pieces
        ]
        if arrival:
            held = arrival()


def _wide_zeros(like: Tensor, *shape: int) -> Tensor:
    """Sums are kept in FP32 at least, so that their error does not grow with the ranks."""
    dtype = torch.promote_types(_torch.dtype_for_some_keys(like), torch.float32)
    return like.new_zeros(shape or like.shape, dtype=dtype)


class _JointAttention:
    """The online softmax, over results for disjoint keys.

    Unlike `merge`, it keeps maxima and sums apart: an LSE loses the sum beside a huge maximum.
    """

    def __init__(self, q: Tensor, value_dim: int) -> None:
        batch, queries, heads, _ = q.shape
        self._weighted = _wide_zeros(q, batch, queries, heads, value_dim)
        self._state = _wide_zeros(q, batch, heads, queries, 2)
        self._state[..., 0] = torch.finfo(self._state.dtype).min

    def add(self, rows: slice, out: Tensor, state: Tensor) -> None:
        old_max, old_sum = self._state[:, :, rows].unbind(-1)
        own_max, own_sum = state[..., 0], state[..., 1]
        joint_max = torch.maximum(old_max, own_max)
        decay, weight = (old_max - joint_max).exp_(), (own_max - joint_max).exp_().mul_(own_sum)
        self._weighted[:, rows].mul_(_by_row(decay)).addcmul_(out, _by_row(weight))
        old_sum.mul_(decay).add_(weight)
        old_max.copy_(joint_max)

    def finish(self, dtype: torch.dtype) -> Results:
        sums = self._state[..., 1]
        out = self._weighted.div_(_by_row(sums.masked_fill(sums == 0, 1)))
        return Results(out.to(dtype), self._state)


def _by_row(factors: Tensor) -> Tensor:
    """From (batch, heads, queries) to what broadcasts over an output."""
    return factors.transpose(1, 2).unsqueeze(-1)
