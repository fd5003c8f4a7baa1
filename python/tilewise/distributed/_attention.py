"""`ring_attention`: its checks, and its place in autograd."""

import operator
from typing import Any, Literal, NamedTuple, NoReturn, TypedDict, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from tilewise import _torch
from tilewise._call import Inputs, Options, Window
from tilewise._torch_autograd import is_transformed
from tilewise._torch_runner import allows_tf32, autocast, untraced
from tilewise.distributed import _passes
from tilewise.distributed._agreement import Terms, agree, terms_of
from tilewise.distributed._group import Group
from tilewise.distributed._zigzag import UNBOUNDED


class _Keywords(TypedDict, total=False):
    causal: bool
    group: ProcessGroup | None
    scale: float | None
    window: Window | None
    softcap: float | None
    deterministic: bool


@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Keywords],
) -> Tensor: ...


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...


@untraced
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: ProcessGroup | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes this rank's shard of `tilewise.attention` over the whole sequence.

    Every rank of the group calls it, and later its backward pass, with the same shapes, types and
    options. Gradients flow from both results to q, k and v.

    Args:
        q: (batch, queries, heads, dim): this rank's tokens, in the order that `shard` gives.
        k: (batch, keys, kv_heads, dim), sharded likewise, where kv_heads divides heads.
        v: (batch, keys, kv_heads, value_dim).
        causal: Hides keys after the diagonal of the whole sequence.
        group: The ranks that share the sequence; all by default.
        scale: Multiplies the scores; 1 / sqrt(dim) by default.
        window: (left, right): how many keys before and after that diagonal are visible.
        softcap: Scores become softcap * tanh(score / softcap).
        deterministic: Makes equal inputs on as many ranks give equal bits in the gradients too.
        return_lse: Also returns the natural logarithm of each row's denominator.

    Returns:
        The output, (batch, queries, heads, value_dim); with return_lse, it and the LSE,
        (batch, heads, queries).

    Raises:
        TypeError: On any rank, an argument or its element type is not accepted.
        ValueError: On any rank, a shape, device or value is wrong; or the ranks disagree.
        RuntimeError: There is no process group, or another rank was lost.
    """
    members = Group(group)
    if isinstance(q, Tensor) and q.dtype is not torch.float8_e4m3fn:
        q, k, v = autocast(q, k, v)
    inputs = Inputs(q, k, v)
    options = Options(
        causal, scale, window, softcap, deterministic=deterministic, allow_tf32=allows_tf32(q)
    )
    terms = agree(members, q, lambda: _checked_terms(members, inputs, options, return_lse))
    call = _Call(members, options._replace(causal=False, window=_band_of(options)), terms)
    results: tuple[Tensor, Tensor] = _RingAttention.apply(q, k, v, call)
    return results if return_lse else results[0]


def _checked_terms(group: Group, inputs: Inputs, options: Options, return_lse: bool) -> Terms:
    terms: dict[str, object] = {"the call": "ring_attention"}
    for name, tensor in zip("qkv", inputs, strict=False):
        terms |= terms_of(name, tensor, group)
        terms[f"{name}.requires_grad"] = tensor.requires_grad and torch.is_grad_enabled()
        _check_operand(name, tensor, group)
    if is_transformed():
        raise NotImplementedError(
            "ring_attention does not run under torch.func or forward-mode differentiation"
        )
    if isinstance(options.causal, Tensor):
        raise TypeError("causal is a tensor; it must be True or False")
    # With no queries, this only checks the arguments.
    _torch.attention(inputs._replace(q=inputs.q[:, :0]), options, False, False)
    for name, length in (("q", inputs.q.shape[1]), ("k", inputs.k.shape[1])):
        if length % 2 and _band_of(options) != UNBOUNDED:
            raise ValueError(
                f"{name} has {length} tokens on this rank; with causal or a window, expected an "
                "even number, as tilewise.distributed.shard gives"
            )
    return terms | {
        "causal": bool(options.causal),
        "window": _band_of(options),
        "scale": None if options.scale is None else float(options.scale),
        "softcap": None if options.softcap is None else float(options.softcap),
        "deterministic": bool(options.deterministic),
        "return_lse": bool(return_lse),
    }


def _check_operand(name: str, tensor: Tensor, group: Group) -> None:
    if tensor.ndim != 4:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected 4 dimensions, "
            "(batch, sequence, heads, dim)"
        )
    if tensor.dtype is torch.float8_e4m3fn:
        raise TypeError(f"{name} has dtype float8_e4m3fn; ring_attention does not take FP8")
    if tensor.is_cuda and group.size > 1 and group.backends["cuda"] == "gloo":
        raise ValueError(
            f"{name} is on {tensor.device}, but Gloo sends only from the CPU; use an NCCL group"
        )


def _band_of(options: Options) -> Window:
    """One window for both `window` and `causal`."""
    left, right = (x if x is None else operator.index(x) for x in options.window or UNBOUNDED)
    return left, 0 if options.causal else right


class _Call(NamedTuple):
    group: Group
    options: Options
    terms: Terms


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: _Call) -> tuple[Tensor, Tensor]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        # Not around `apply`, out of which activation checkpointing raises to stop early.
        with call.group.failing_together():
            results = _passes.forward(call.group, Inputs(q, k, v), call.options)
            ctx.save_for_backward(q, k, v, *results)
            return results.out_and_lse(q.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        group, options, terms = ctx.call
        with group.failing_together():
            saved = ctx.saved_tensors
        agree(group, saved[0], lambda: {**terms, "the call": "ring_attention's backward pass"})
        with group.failing_together():
            wanted = ctx.needs_input_grad[:3]
            return *_Gradients.apply(group, options, wanted, d_out, d_lse, *saved), None


class _Gradients(torch.autograd.Function):
    """Keeps the gradients in the graph, so that differentiating them fails instead of giving 0."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        group, options, wanted, d_out, d_lse, q, k, v, out, state = arguments
        # Autograd's ZeroTensor has no memory to read.
        d_out, d_lse = (None if d is None or d._is_zerotensor() else d for d in (d_out, d_lse))
        d_results = torch.zeros_like(out) if d_out is None else d_out, d_lse
        results = _passes.Results(out, state)
        return tuple(_passes.backward(group, Inputs(q, k, v), options, wanted, results, *d_results))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError("ring_attention has no second derivative")
