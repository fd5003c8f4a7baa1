"""The implementations that are compared, each behind one interface.

`prepare` does whatever a careful user would do once, untimed, and returns the call to time.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

import tilewise
from tilewise import flash_attn

from ..errors import CommandError
from .case import Case
from .fp8 import to_fp8
from .inputs import Inputs
from .pages import Pages
from .results import FP8, QUANTIZE, UNQUANTIZED

#: Returns the output, as a view in the layout of `Inputs.q`.
Call = Callable[[], torch.Tensor]


class UnsupportedError(Exception):
    """The contender has no way to run the case."""


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Case, Inputs], Call]
    devices: tuple[str, ...] = ("cpu", "cuda")
    #: Held around `prepare` and the calls, and not timed.
    context: Callable[[Case], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: What is known beforehand of the memory it needs beyond inputs and output.
    extra_bytes: Callable[[Case], int] = lambda case: 0
    #: The package it needs, if not PyTorch.
    module: str | None = None
    #: The cases that it runs without being named.
    by_default: Callable[[Case], bool] = lambda case: not case.paged
    takes_fp8: bool = False
    takes_latent: bool = False

    def lacks(self, case: Case) -> str | None:
        if case.fp8 and not self.takes_fp8:
            return "FP8 inputs"
        return "latent cache" if case.latent and not self.takes_latent else None

    def suits(self, case: Case) -> bool:
        return self.by_default(case) and self.lacks(case) is None


def _refuse(features: dict[str, bool]) -> None:
    for feature, wanted in features.items():
        if wanted:
            raise UnsupportedError(f"takes no {feature}")


def _heads_first(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return inputs.q.transpose(-3, -2), inputs.k.transpose(-3, -2), inputs.v.transpose(-3, -2)


def _ours(function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
    def call() -> torch.Tensor:
        try:
            out: torch.Tensor = function(*arguments, **options)
        except (TypeError, ValueError) as error:
            raise UnsupportedError(str(error)) from error
        return out

    return call


def _unpaged(case: Case, inputs: Inputs, **options: Any) -> Call:
    return _ours(
        tilewise.attention,
        *inputs.qkv,
        causal=case.causal,
        window=None if case.window is None else (case.window, 0),
        q_offsets=inputs.offsets,
        k_offsets=inputs.offsets,
        key_lengths=inputs.key_lengths,
        bias=inputs.bias,
        dropout=case.dropout,
        deterministic=case.deterministic,
        **options,
    )


def _in_fp8(inputs: Inputs, suffix: str) -> tuple[Inputs, dict[str, torch.Tensor]]:
    """Converted inputs, and their (batch, heads) scales as keyword arguments."""
    (q, k, v), scales = zip(*(to_fp8(x, over=(1, 3)) for x in inputs.qkv), strict=True)
    keywords = {name + suffix: scale for name, scale in zip("qkv", scales, strict=True)}
    return replace(inputs, q=q, k=k, v=v), keywords


def _pages(inputs: Inputs) -> Pages:
    if inputs.pages is None:
        raise UnsupportedError("runs only the paged cases")
    return inputs.pages


def _paged(case: Case, inputs: Inputs, **options: Any) -> Call:
    pages = _pages(inputs)
    arguments = inputs.q, pages.k, pages.v, pages.table, pages.lengths
    options |= {"q_offsets": inputs.offsets, "causal": case.causal}
    return _ours(tilewise.paged_attention, *arguments, **options)


def _fp8(case: Case, inputs: Inputs) -> Call:
    pages = _pages(inputs)
    (k, k_scale), (v, v_scale) = (to_fp8(pool, over=(0, 1, 3)) for pool in (pages.k, pages.v))
    converted = replace(inputs, pages=replace(pages, k=k, v=v))
    return _paged(case, converted, k_scale=k_scale, v_scale=v_scale)


def _cache(case: Case, inputs: Inputs) -> Call:
    _refuse({"prefill here": not case.decode})
    pool = _pages(inputs).k
    cache = tilewise.PagedKVCache(
        *(1, case.kv_heads, case.dim),
        pages=len(pool) + case.batch,
        page_size=pool.shape[1],
        dtype=pool.dtype,
        device=pool.device,
    )
    sequences, lasts = [], [count - 1 for count in case.key_counts]
    for index, last in enumerate(lasts):
        own = index * case.length
        tokens = [*range(case.shared), *range(own + case.shared, own + last)]
        sequences.append(sequence := cache.add(tokens))
        if (found := cache.length(sequence)) < last:
            rest = inputs.k[index, found:last], inputs.v[index, found:last]
            cache.append([sequence], [tokens[found:]]).write(0, *rest)
    step = cache.append(sequences, counts=[1] * case.batch)
    step.write(0, inputs.k[range(case.batch), lasts], inputs.v[range(case.batch), lasts])
    attend = _ours(step.attention, 0, inputs.q[:, 0])
    attend()  # Whatever a step prepares for its first layer serves all the others.
    return lambda: attend()[:, None]


def _tilewise(case: Case, inputs: Inputs) -> Call:
    if case.fp8:
        converted, scales = _in_fp8(inputs, "_scale")
        return _unpaged(case, converted, **scales)
    if (pages := inputs.pages) is None:
        return _unpaged(case, inputs)
    if case.latent or not case.decode:
        return _paged(case, inputs)
    options = {"cache_seqlens": pages.lengths, "block_table": pages.table}
    return _ours(flash_attn.flash_attn_with_kvcache, inputs.q, pages.k, pages.v, **options)


def _standard(case: Case, inputs: Inputs) -> Call:
    _refuse({"packed sequences": case.packed})
    # Folding each group of query heads into the rows spares it repeating K and V.
    matrices = case.batch * case.kv_heads
    q, k, v = (x.contiguous().view(matrices, -1, case.dim) for x in _heads_first(inputs))
    hidden = None
    if case.causal:
        visible = torch.ones(case.length, case.length, dtype=torch.bool, device=q.device).tril_()
        hidden = (visible if case.window is None else visible.triu_(-case.window)).logical_not_()
    elif inputs.key_lengths is not None:
        hidden = torch.arange(case.length, device=q.device) >= inputs.key_lengths.view(-1, 1, 1, 1)
    unused = q.new_zeros(())

    def call() -> torch.Tensor:
        scores = torch.baddbmm(unused, q, k.mT, beta=0, alpha=1 / math.sqrt(case.dim))
        # Neither step changes the scores' gradient, and recording them would add copies to it.
        by_head = scores.detach().view(case.batch, case.heads, case.queries, case.length)
        if inputs.bias is not None:
            by_head += inputs.bias
        if hidden is not None:
            by_head.masked_fill_(hidden, -math.inf)
        out = torch.bmm(dropout(scores.softmax(-1), case.dropout), v)
        return out.view(case.batch, case.heads, case.queries, case.dim).transpose(1, 2)

    return call


def _standard_bytes(case: Case) -> int:
    mask = case.length**2 if case.causal else 0
    matrices = 2 + 2 * case.backward + 2 * (case.dropout > 0)
    return matrices * case.score_bytes + mask + case.input_bytes


@contextlib.contextmanager
def _held_to(backend: SDPBackend, case: Case) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(backend))
        if case.deterministic:
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            # That mode would also spend time filling every new tensor.
            settings: Any = torch.utils.deterministic
            fills = settings.fill_uninitialized_memory
            stack.callback(setattr, settings, "fill_uninitialized_memory", fills)
            settings.fill_uninitialized_memory = False
        yield


def _sdpa(case: Case, inputs: Inputs, accepts: Callable[[Any], bool] | None = None) -> Call:
    _refuse(
        {
            "window through SDPA": case.window is not None,
            "packed sequences through SDPA": case.packed,
            "key lengths through SDPA": inputs.key_lengths is not None,
            "dropout on a CPU": case.dropout > 0 and inputs.q.is_cpu,
        }
    )
    q, k, v = _heads_first(inputs)
    grouped = case.heads != case.kv_heads
    arguments = q, k, v, inputs.bias, case.dropout, case.causal
    if accepts is not None and not accepts(torch.backends.cuda.SDPAParams(*arguments, grouped)):
        raise UnsupportedError(f"PyTorch does not offer it for {case.dtype} with these settings")
    return lambda: scaled_dot_product_attention(*arguments, enable_gqa=grouped).transpose(1, 2)


def _cudnn(case: Case, inputs: Inputs) -> Call:
    return _sdpa(case, inputs, torch.backends.cuda.can_use_cudnn_attention)


def _efficient(case: Case, inputs: Inputs) -> Call:
    return _sdpa(case, inputs, torch.backends.cuda.can_use_efficient_attention)


def _fa2(case: Case, inputs: Inputs) -> Call:
    _refuse({"bias": case.bias})
    if not case.packed and case.window is None:
        return _sdpa(case, inputs, torch.backends.cuda.can_use_flash_attention)
    # The operator behind SDPA takes the offsets and window that SDPA cannot pass on.
    return lambda: torch.ops.aten._flash_attention_forward(
        *(inputs.q, inputs.k, inputs.v),
        *(inputs.offsets, inputs.offsets, case.length, case.length),
        dropout_p=case.dropout,
        is_causal=case.causal,
        return_debug_mask=False,
        window_size_left=case.window,
        window_size_right=None if case.window is None else 0,
    )[0]


def _flash_package(module_name: str, case: Case, inputs: Inputs) -> Call:
    """FlashAttention 2 and 3 agree on the arguments used here, but only 2 has dropout."""
    lacks_dropout = case.dropout > 0 and module_name != "flash_attn"
    _refuse({"bias": case.bias, "float32": case.dtype == "float32", "dropout": lacks_dropout})
    module = importlib.import_module(module_name)
    inputs, scales = _in_fp8(inputs, "_descale") if case.fp8 else (inputs, {})
    qkv = inputs.qkv
    options: dict[str, Any] = {
        **scales,
        "causal": case.causal,
        "window_size": (-1, -1) if case.window is None else (case.window, 0),
        "deterministic": case.deterministic,
        **({"dropout_p": case.dropout} if case.dropout else {}),
    }
    if (pages := inputs.pages) is not None:
        _refuse({"paged prefill here": not case.decode})
        table = "block_table" if module_name == "flash_attn" else "page_table"
        options = {"cache_seqlens": pages.lengths, table: pages.table}
        return partial(module.flash_attn_with_kvcache, inputs.q, pages.k, pages.v, **options)
    if case.decode:
        return partial(module.flash_attn_with_kvcache, *qkv, cache_seqlens=inputs.key_lengths)
    if case.packed:
        packing = inputs.offsets, inputs.offsets, case.length, case.length
        return partial(module.flash_attn_varlen_func, *qkv, *packing, **options)
    return partial(module.flash_attn_func, *qkv, **options)


def _suits_flex(case: Case) -> bool:
    return case.window is not None or case.packed or case.bias


def _flex(case: Case, inputs: Inputs) -> Call:
    if not _suits_flex(case):
        raise UnsupportedError("is compiled only for windows, packed sequences and biases")
    _refuse({"dropout": case.dropout > 0})
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = (x[None] if case.packed else x for x in _heads_first(inputs))
    tokens, window, bias = q.shape[2], case.window, inputs.bias
    sequence = None
    if inputs.offsets is not None:
        sequence = torch.repeat_interleave(inputs.offsets.diff())

    def visible(_b: Any, _h: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        shown = query >= key if case.causal else key >= 0
        if window is not None:
            shown = shown & (query - key <= window)
        return shown if sequence is None else shown & (sequence[query] == sequence[key])

    options: dict[str, Any] = {"enable_gqa": case.heads != case.kv_heads}
    if case.causal or case.packed:
        options["block_mask"] = create_block_mask(visible, None, None, tokens, tokens, q.device)
    if bias is not None:
        options["score_mod"] = lambda score, _b, h, query, key: score + bias[0, h, query, key]
    # Past its limit on recompilations, torch.compile would stop fusing.
    torch.compiler.reset()
    attend: Callable[..., Any] = flex_attention
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return lambda: compiled(q, k, v, **options).transpose(1, 2).view_as(inputs.q)


def _keeping_saved_tensors(case: Case) -> contextlib.AbstractContextManager[object]:
    """A compiled backward would otherwise overwrite them, and could run only once."""
    config = importlib.import_module("torch._functorch.config")
    return config.patch(donated_buffer=False)  # type: ignore[no-any-return]


def _package(name: str, module: str, **fields: Any) -> Contender:
    return Contender(name, partial(_flash_package, module), ("cuda",), module=module, **fields)


def _suits_fa3(case: Case) -> bool:
    return case.dim in (128, 256) if case.fp8 else case.decode or not case.paged


def _beside_fp8(name: str, **options: Any) -> Contender:
    """tilewise on the inputs of an FP8 case as they are."""
    return Contender(name, partial(_unpaged, **options), by_default=lambda c: c.fp8, takes_fp8=True)


def _backend(
    name: str, prepare: Callable[[Case, Inputs], Call], device: str, backend: SDPBackend
) -> Contender:
    """In paged decode it is the unpaged peer, where all sequences are alike and distinct."""

    def by_default(case: Case) -> bool:
        return not case.paged or (case.decode and not case.lengths and not case.shared)

    return Contender(name, prepare, (device,), partial(_held_to, backend), by_default=by_default)


# Standard attention is last: a GPU keeps its score matrices until the case ends.
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(
            "tilewise", _tilewise, by_default=lambda case: True, takes_fp8=True, takes_latent=True
        ),
        _beside_fp8(QUANTIZE, quantize=True),
        _beside_fp8(UNQUANTIZED),
        Contender("unpaged", _unpaged, by_default=lambda case: case.paged and not case.decode),
        Contender(
            "invariant",
            partial(_paged, batch_invariant=True),
            by_default=lambda c: c.paged,
            takes_latent=True,
        ),
        Contender(FP8, _fp8, by_default=lambda case: case.paged and case.kv_bytes > 1e9),
        Contender("cache", _cache, by_default=lambda case: case.shared > 0),
        _backend("cudnn", _cudnn, "cuda", SDPBackend.CUDNN_ATTENTION),
        Contender("fa2", _fa2, ("cuda",), partial(_held_to, SDPBackend.FLASH_ATTENTION)),
        Contender(
            "efficient",
            _efficient,
            ("cuda",),
            partial(_held_to, SDPBackend.EFFICIENT_ATTENTION),
            by_default=lambda case: case.dtype == "float32" and not case.paged,
        ),
        _package("flash-attn", "flash_attn"),
        _package("fa3", "flash_attn_interface", by_default=_suits_fa3, takes_fp8=True),
        Contender("flex", _flex, ("cuda",), _keeping_saved_tensors),
        _backend("sdpa", _sdpa, "cpu", SDPBackend.FLASH_ATTENTION),
        Contender("standard", _standard, extra_bytes=_standard_bytes),
    )
}


def _why_absent(contender: Contender, device: torch.device) -> str | None:
    if device.type not in contender.devices:
        return f"does not run on {device.type}"
    if contender.module is not None:
        try:
            importlib.import_module(contender.module)
        except (ImportError, OSError) as error:
            return f"does not import: {error}"
    return None


def every_contender(device: torch.device, cases: Sequence[Case]) -> list[Contender]:
    wanted = [c for c in CONTENDERS.values() if any(map(c.suits, cases))]
    present = [c for c in wanted if _why_absent(c, device) is None]
    return [c for c in present if c.name != "flex" or any(map(_suits_flex, cases))]


def named_contenders(names: Sequence[str], device: torch.device) -> list[Contender]:
    for name in names:
        if name not in CONTENDERS:
            raise CommandError(
                f"no contender is named '{name}'; choose from {', '.join(CONTENDERS)}"
            )
        if reason := _why_absent(CONTENDERS[name], device):
            raise CommandError(f"contender '{name}' {reason}")
    return [contender for name, contender in CONTENDERS.items() if name in names]
