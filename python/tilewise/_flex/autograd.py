"""Runs a traced call by the cheapest of the routes that `_torch_autograd` describes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import _torch_autograd as routes
from tilewise._flex import native, operators
from tilewise._flex.native import OWN_TENSORS, Call


def run(call: Call, wants_lse: bool, wants_state: bool) -> Any:
    """Gives the output, the LSE and the state. What is not wanted may be None."""
    tensors = [tensor for tensor in call.tensors() if tensor is not None]
    if not all(routes.is_eager(tensor) for tensor in (call.q, *call.captured)):
        if routes.is_transformed():
            return _Transformed.apply(call.settings, *call.tensors())
        return operators.forward(*operators.flatten(call))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Eager.apply(call.settings, *call.tensors())
    return native.forward(call, wants_lse, wants_state)


def _save(ctx: Any, call: Call, results: Sequence[Tensor]) -> None:
    out, _, state = results
    ctx.settings = call.settings
    ctx.mark_non_differentiable(state)
    ctx.save_for_backward(out, state, *call.tensors())
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, asked: Sequence[bool], d_out: Tensor | None, d_lse: Tensor | None
) -> list[Tensor | None]:
    """One entry for each of the call's tensors."""
    out, state, *tensors = ctx.saved_tensors
    call = native.call_of(tensors, ctx.settings)
    wanted = [all(pair) for pair in zip(asked, native.has_gradient(call), strict=True)]
    if not any(wanted):
        return [None] * len(wanted)
    if d_out is None:
        d_out = torch.zeros_like(out)
    rest = (wanted, out, state, d_out, d_lse)
    if routes._is_eager_backward(d_out, d_lse):
        found = iter(native.backward(call, *rest))
    elif routes.is_transformed():
        found = iter(_TransformedBackward.apply(call.settings, *rest, *tensors))
    else:
        found = iter(operators.backward(*operators.flatten(call), *rest))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _function_backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
    return None, *_gradients(ctx, ctx.needs_input_grad[1:], d_out, d_lse)


def _operator_backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
    asked = ctx.needs_input_grad
    gradients = _gradients(ctx, (*asked[:OWN_TENSORS], *asked[OWN_TENSORS]), d_out, d_lse)
    # PyTorch takes an empty list of numbers for one of tensors, and expects a list back.
    for_settings: list[Any] = [[] if entry == [] else None for entry in asked[OWN_TENSORS + 1 :]]
    return *gradients[:OWN_TENSORS], gradients[OWN_TENSORS:], *for_settings


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: native.Settings, *tensors: Any) -> Any:
        call = native.call_of(tensors, settings)
        results = native.forward(call, True, True)
        _save(ctx, call, results)
        return results

    backward = staticmethod(_function_backward)


class _Transformed(routes._Transformed):
    @staticmethod
    def forward(settings: native.Settings, *tensors: Any) -> Any:
        return operators.forward(*operators.flatten(native.call_of(tensors, settings)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, native.call_of(inputs[1:], inputs[0]), output)

    backward = staticmethod(_function_backward)


class _TransformedBackward(routes._TransformedBackward):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        settings, wanted, out, state, d_out, d_lse, *tensors = arguments
        call = operators.flatten(native.call_of(tensors, settings))
        return tuple(operators.backward(*call, wanted, out, state, d_out, d_lse))


operators.forward.register_autograd(
    _operator_backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, operators.unflatten(inputs), output),
)
operators.backward.register_autograd(routes._refuse_second_derivative)
