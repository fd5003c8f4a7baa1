"""Runs calls on PyTorch tensors, by the cheapest route that autograd and tracing allow."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewise import _torch
from tilewise import _torch_autograd as autograd
from tilewise import _torch_operators as operators
from tilewise import _torch_paged_operators as paged_operators
from tilewise._call import SEED_LIMIT, AppendInputs, Inputs, Options, PagedInputs, PagedOptions

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Makes torch.compile run the function between two graphs."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as an enclosing torch.autocast casts the operands of PyTorch's own attention."""
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v = (x.to(dtype) if _is_castable(x) else x for x in (q, k, v))
    return q, k, v


def _is_castable(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64


def allows_tf32(q: object) -> bool:
    if not (isinstance(q, Tensor) and q.dtype is torch.float32 and q.is_cuda):
        return False
    if not torch.compiler.is_dynamo_compiling():
        return _torch.matmuls_allow_tf32()
    from tilewise import _torch_compile

    return bool(_torch_compile.matmuls_allow_tf32())


def _needs_gradient(tensors: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def is_causal_bias(mask: object) -> bool:
    # Importing the module takes seconds, and whoever holds such an object has done so.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _refuse_misplaced_masks(bias: object, causal: object) -> None:
    if type(bias) is not Tensor and is_causal_bias(bias):
        raise TypeError(
            "bias is a CausalBias, which holds no values; pass causal=True for causal_lower_right, "
            "or give it to tilewise.scaled_dot_product_attention"
        )
    if isinstance(causal, Tensor) and causal.ndim > 0:
        raise TypeError("causal is a tensor; it must be True or False. A mask has its own argument")


def attention(inputs: Inputs, options: Options, wants_lse: bool) -> tuple[Any, Any]:
    if inputs.bias is not None or type(options.causal) is not bool:
        _refuse_misplaced_masks(inputs.bias, options.causal)
    is_float8 = inputs.q.dtype is torch.float8_e4m3fn
    if torch._C._is_any_autocast_enabled() and not is_float8:
        inputs = Inputs(*autocast(*inputs[:3]), *inputs[3:])
    if options.dropout:
        # Kernels read the seed from the device, so a replayed graph draws a new one.
        seed = torch.randint(SEED_LIMIT, (1,), device=inputs.q.device)
        inputs = inputs._replace(dropout_seed=seed)
    if allows_tf32(inputs.q):
        options = options._replace(allow_tf32=True)
    forward_only = is_float8 or options.quantize
    if forward_only:
        refuse_gradients(inputs, None, "FP8 attention has none; run it")

    if not autograd.is_eager(inputs.q):
        # torch.jit.trace checks a trace against a second one, which it takes without gradients.
        keeps_state = not forward_only and (torch.is_grad_enabled() or autograd.is_jit_tracing())
        out, lse, _ = _traced_attention(*operators.flatten(inputs, options, keeps_state))
    elif _needs_gradient(inputs):
        out, lse = autograd.EagerAttention.apply(*inputs, options, wants_lse)
    else:
        out, lse, _ = _torch.attention(inputs, options, wants_lse, False)
    return out, lse


def merge(arrays: tuple[Any, ...]) -> tuple[Any, Any]:
    if not autograd.is_eager(arrays[0]):
        out, lse = _traced_merge(*arrays)
    elif _needs_gradient(arrays):
        out, lse = autograd.EagerMerge.apply(*arrays)
    else:
        out, lse = _torch.merge(arrays)
    return out, lse


def refuse_gradients(
    call: NamedTuple, out: object = None, reason: str = "calls on a KV cache have none; run them"
) -> None:
    if not _needs_gradient((*call, out)):
        return
    names = (*call._fields, "out")
    name = next(name for name, x in zip(names, (*call, out), strict=True) if _needs_gradient((x,)))
    raise NotImplementedError(
        f"{name} requires a gradient, but {reason} under torch.no_grad() or torch.inference_mode()"
    )


def paged_attention(
    inputs: PagedInputs, options: PagedOptions, wants_lse: bool, out: Any
) -> tuple[Any, Any]:
    refuse_gradients(inputs, out)
    if type(options.causal) is not bool:
        _refuse_misplaced_masks(None, options.causal)
    if allows_tf32(inputs.q):
        options = options._replace(allow_tf32=True)
    if autograd.is_eager(inputs.q):
        return _torch.paged_attention(inputs, options, wants_lse, out)
    _refuse_transforms()
    return paged_operators.attention(inputs, options, out)


def check_paged_attention(inputs: PagedInputs, options: PagedOptions) -> None:
    refuse_gradients(inputs)
    if autograd.is_eager(inputs.q):
        _torch.check_paged_attention(inputs, options)


def append(inputs: AppendInputs, interleaved: bool, queries_advance: bool) -> Any:
    refuse_gradients(inputs)
    if autograd.is_eager(inputs.k):
        return _torch.append(inputs, interleaved, queries_advance)
    _refuse_transforms()
    return paged_operators.append(inputs, interleaved, queries_advance)


def _refuse_transforms() -> None:
    if autograd.is_transformed():
        raise NotImplementedError(
            "calls on a KV cache do not run under torch.func or forward-mode differentiation"
        )


def _traced_attention(*call: Any) -> Any:
    if not autograd.is_transformed():
        return operators.attention(*call)
    if not torch.compiler.is_compiling():
        return autograd.TransformedAttention.apply(*call)
    from tilewise import _torch_compile

    return _torch_compile.attention(*call)


def _traced_merge(*arrays: Any) -> Any:
    if not autograd.is_transformed():
        return operators.merge(arrays)
    if not torch.compiler.is_compiling():
        return autograd.TransformedMerge.apply(*arrays)
    from tilewise import _torch_compile

    return _torch_compile.merge(*arrays)
