"""The changes to PyTorch that bring its attention calls here, each with its undoing."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewise import _core, _sdpa
from tilewise._patch.reasons import WANTS_WEIGHTS, reason_to_decline

# Told of each call: why it was declined, or None if it was taken.
Report = Callable[[str | None], None]


@contextmanager
def redirected(report: Report) -> Iterator[None]:
    with _operator_replaced(report), _modules_call_it(report), _compiled_afresh():
        yield


@contextmanager
def _operator_replaced(report: Report) -> Iterator[None]:
    """Replacing the operator, not the Python function, reaches every alias, script and tracer."""
    operator = torch.ops.aten.scaled_dot_product_attention.default
    original: Any = torch.library.get_kernel(operator, "CPU")  # one kernel serves all devices

    def kernel(
        keys: torch.DispatchKeySet,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        call = (q, k, v, mask, dropout_p, is_causal)
        reason = reason_to_decline(q, k, v, mask)
        if reason is None:
            try:
                out = _sdpa.attention(*call, scale, enable_gqa)
            except (TypeError, ValueError) as error:  # PyTorch accepts it, or has its own error
                reason = str(error)
        report(reason)
        if reason is None:
            return out
        return original.call_boxed(keys, *call, scale=scale, enable_gqa=enable_gqa)

    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            library.impl(
                operator, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True
            )
        yield
    finally:
        library._destroy()


@contextmanager
def _modules_call_it(report: Report) -> Iterator[None]:
    """nn.MultiheadAttention has two ways around the operator: one is closed, one is reported."""
    original = functional.multi_head_attention_forward
    place = list(inspect.signature(original).parameters).index("need_weights")

    def report_weights() -> None:
        report(WANTS_WEIGHTS)

    # What torch.compiler.assume_constant_result does, without importing Dynamo: it then calls
    # this while tracing, where it would otherwise compile again for each new count.
    report_weights._dynamo_marked_constant = True  # type: ignore[attr-defined]

    @functools.wraps(original)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        if arguments[place] if len(arguments) > place else keywords.get("need_weights", True):
            report_weights()
        return original(*arguments, **keywords)

    forward.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    functional.multi_head_attention_forward = forward
    try:
        yield
    finally:
        functional.multi_head_attention_forward = original
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


@contextmanager
def _compiled_afresh() -> Iterator[None]:
    """torch.compile's caches, in memory and on disk, do not know which kernel a graph was given."""
    # The entry's default, unlike an assigned value, holds in every thread.
    config: Any = torch.compiler.config
    entry, assigned = config._config["cache_key_tag"], config.cache_key_tag
    default, ours = entry.default, f"{assigned}+tilewise{_core.__version__}"

    def start_compiling_under(in_this_thread: str, in_others: str) -> None:
        config.cache_key_tag, entry.default = in_this_thread, in_others
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    start_compiling_under(ours, ours)
    try:
        yield
    finally:
        start_compiling_under(assigned, default)
