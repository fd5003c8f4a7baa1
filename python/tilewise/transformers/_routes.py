"""Chooses the kernel call that computes a layer's attention with the least work."""

import torch
from torch import Tensor

from tilewise import _torch_autograd, _torch_runner
from tilewise._call import Inputs, Options, PagedInputs, PagedOptions
from tilewise.transformers._mask import Visibility
from tilewise.transformers._padding import Padding, Segments, Spans


def run(inputs: Inputs, options: Options, visibility: Visibility) -> Tensor:
    """Takes and returns (batch, sequence, heads, dim), whether or not `inputs` has offsets."""
    padding = visibility.padding
    if inputs.q_offsets is not None or inputs.k_offsets is not None:
        return _run_packed(inputs, options, visibility)
    inputs = inputs._replace(key_lengths=visibility.key_lengths)
    if padding is None:
        return _attend(inputs, options)
    # A bias that the rows share cannot follow them into a packed batch, and pages take none.
    if inputs.bias is None:
        if padding.key_spans is not None and _can_read_as_pages(inputs, options):
            return _run_paged(inputs, options, padding.key_spans, padding.segments)
        if padding.segments is not None:
            q_offsets, k_offsets, lengths = padding.segments[:3]
            inputs = inputs._replace(q_offsets=q_offsets, k_offsets=k_offsets, key_lengths=lengths)
            return _attend_end_to_end(inputs, options)
    return _run_in_blocks(inputs, options, padding)


def _run_packed(inputs: Inputs, options: Options, visibility: Visibility) -> Tensor:
    batch = inputs.q.shape[0]
    if batch > 1 and not (inputs.bias is None and inputs.mask is None):
        raise NotImplementedError(
            f"packed sequences with a position_bias or a dense mask need a batch of 1, not {batch}"
        )
    if visibility.key_lengths is not None:
        raise NotImplementedError("cu_seq_lens_q and cu_seq_lens_k cannot go with a static cache")
    if visibility.padding is not None:
        inputs = inputs._replace(mask=visibility.padding.real_keys.flatten())
    return _attend_end_to_end(inputs, options)


def _can_read_as_pages(inputs: Inputs, options: Options) -> bool:
    """Only a cache is worth it: laying its rows end to end would copy it."""
    if inputs.k.shape[1] <= inputs.q.shape[1] or options.dropout:
        return False
    learns = any(x is not None and x.requires_grad for x in (*inputs[:3], inputs.sinks))
    return not (learns and torch.is_grad_enabled()) and not _torch_autograd.is_transformed()


def _run_paged(inputs: Inputs, options: Options, spans: Spans, segments: Segments | None) -> Tensor:
    q, k, v = _torch_runner.autocast(*inputs[:3])
    if segments is None:
        call = PagedInputs(q, k, v, None, spans.ends, spans.starts)
    else:
        starts, ends = segments.slots
        call = PagedInputs(q.flatten(0, 1), k, v, segments.pages, ends, starts, segments.q_offsets)
    scoring = PagedOptions(options.causal, options.scale, options.window, options.softcap)
    call = call._replace(sinks=inputs.sinks)
    out: Tensor = _torch_runner.paged_attention(call, scoring, False, None)[0]
    return out.view(*q.shape[:3], v.shape[3])


def _run_in_blocks(inputs: Inputs, options: Options, padding: Padding) -> Tensor:
    inputs = inputs._replace(block_mask=padding.blocks(inputs.q.shape[1]))
    if padding.key_lengths is None:
        return _attend(inputs._replace(mask=padding.real_keys[:, None, None, :]), options)
    inputs = inputs._replace(key_lengths=padding.key_lengths)
    return _attend(inputs, options._replace(top_left=True))


def _attend_end_to_end(inputs: Inputs, options: Options) -> Tensor:
    q, k, v = (tensor.flatten(0, 1) for tensor in inputs[:3])
    out = _attend(inputs._replace(q=q, k=k, v=v), options)
    return out.view(*inputs.q.shape[:2], *out.shape[1:])


def _attend(inputs: Inputs, options: Options) -> Tensor:
    out: Tensor = _torch_runner.attention(inputs, options, False)[0]
    return out
