"""Padding costs no attention work. The work is counted from the calls that reach the kernels."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

import gradient_oracle
import oracle
from models import FLOAT32_AGREEMENT, assert_matches_eager, logits_of_real_tokens, with_attention
from small_models import ENCODER, LAYERS, LENGTH, attend, batch, build
from tilewise import _torch
from tilewise.transformers import _packing

SIDES = pytest.mark.parametrize("side", ["left", "right"])


@pytest.fixture
def calls(monkeypatch):
    """Each kernel call's keys, and how many pairs of a query and a key its lengths let in."""
    seen = []

    def record(inputs, k, keys):
        queries = inputs.q.shape[1] if inputs.q_offsets is None else inputs.q_offsets.diff()
        seen.append(SimpleNamespace(k=k, pairs=(queries * keys).sum().item()))

    def attention(inputs, *rest, run=_torch.attention):
        record(inputs, inputs.k, inputs.key_lengths)
        return run(inputs, *rest)

    def paged_attention(inputs, *rest, run=_torch.paged_attention):
        record(inputs, inputs.k_pages, inputs.key_lengths - inputs.key_starts)
        return run(inputs, *rest)

    monkeypatch.setattr(_torch, "attention", attention)
    monkeypatch.setattr(_torch, "paged_attention", paged_attention)
    return seen


@SIDES
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_training_pairs_only_real_tokens(device, calls, name, side):
    ids, mask = (tensor.to(device) for tensor in batch(side))
    model = with_attention(build(name), "tilewise_unpadded", device, torch.float32)
    model.train()(ids, attention_mask=mask)
    assert [call.pairs for call in calls] == [mask.sum(dim=1).square().sum()] * LAYERS


@SIDES
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_by_default_only_queries_that_see_a_key_are_paired(device, calls, name, side):
    ids, mask = (tensor.to(device) for tensor in batch(side))
    with_attention(build(name), "tilewise", device, torch.float32)(ids, attention_mask=mask)
    keys = mask.sum(dim=1)
    queries = keys if (name, side) == ("llama", "left") else LENGTH
    assert [call.pairs for call in calls] == [(queries * keys).sum()] * LAYERS


@pytest.mark.parametrize("padding", ["right", "left", "gaps"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "bert", "modernbert"])
def test_by_default_padding_that_sees_a_key_gets_eagers_result(device, name, padding):
    """Heads for question answering read it, and so does `generate` after right padding."""
    ids, mask = (tensor.to(device) for tensor in batch(padding))
    distance = torch.arange(LENGTH, device=device) - torch.arange(LENGTH, device=device)[:, None]
    near = {"llama": distance <= 0, "bert": distance < LENGTH, "modernbert": distance.abs() <= 3}
    sees_a_key = (near.get(name, (distance <= 0) & (distance > -5)) & mask[:, None].bool()).any(2)

    def run(model):
        return model(ids, attention_mask=mask).logits[sees_a_key]

    assert_matches_eager(build(name), device, run, LAYERS)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_decoding_reads_only_real_keys_and_copies_no_cache(device, calls, static):
    model = with_attention(build("llama"), "tilewise", device, torch.float32)
    ids, mask = (tensor.to(device) for tensor in batch("left"))
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=40)
    for start, end in [(0, 10), (10, 22), (22, 23), (23, LENGTH)]:
        calls.clear()
        model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
        pairs = (mask[:, start:end].sum(dim=1) * mask[:, :end].sum(dim=1)).sum()
        assert [call.pairs for call in calls] == [pairs] * LAYERS
        if start > 0:
            in_cache = [layer.keys.data_ptr() for layer in cache.layers]
            assert [call.k.data_ptr() for call in calls] == in_cache


def real_spans(make, keys, *rows):
    real = torch.zeros(len(rows), keys, dtype=torch.bool, device=make.device)
    for row, spans in zip(real, rows, strict=True):
        for start, end in spans:
            row[start:end] = True
    return real


def mask_for(real, queries, function=masking_utils.causal_mask_function, config=None):
    sizes = (len(real), queries, real.shape[1])
    return transformers.AttentionMaskInterface()["tilewise_unpadded"](
        *sizes, sizes[2] - queries, 0, function, real, device=real.device, config=config
    )


def check_with_poisoned_padding(make, real, queries, is_unread, *, window=None, **learned):
    """NaN in the tokens that are `is_unread` would reach the results if any product took them."""
    keys = real.shape[1]
    clean = dict(zip("qkv", make.qkv(queries, keys, batch=len(real), heads=2), strict=True))
    clean |= learned
    poisoned = clean | {
        name: clean[name].masked_fill(is_unread[:, -clean[name].shape[1] :, None, None], math.nan)
        for name in "qkv"
    }
    is_real_query = real[:, -queries:, None, None]
    visible = real[:, None, None, :] & real[:, None, -queries:, None]
    clean |= {"mask": visible, "causal": True, "window": (window and window - 1, None)}
    causal = masking_utils.causal_mask_function
    function = masking_utils.sliding_window_causal_mask_function(window) if window else causal

    def run(q, k, v, sinks=None, bias=None):
        mask = mask_for(real, queries, function)
        return attend(q, k, v, mask, s_aux=sinks, position_bias=bias), None

    out = run(**poisoned)[0]
    assert out.isfinite().all()
    oracle.Expectation(**clean).check(out * is_real_query)
    if queries > 1:  # a decoding step with gradients skips only whole blocks
        d_out = make.normal(*out.shape) * is_real_query
        found = gradient_oracle.gradients(run, poisoned, d_out)
        gradient_oracle.Expectation(clean, d_out).check(found)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("queries", [40, 13, 1])
def test_padding_on_either_side_is_never_read(make, queries, window):
    real = real_spans(make, 40, [(0, 40)], [(9, 40)], [(0, 31)], [(29, 35)], [(2, 5)], [])
    check_with_poisoned_padding(make, real, queries, ~real, window=window, sinks=make.normal(2))


@pytest.mark.parametrize(
    ("cause", "rows"),
    [
        ("bias", ([(0, 100)], [(0, 300)])),
        ("bias", ([(140, 300)], [(260, 300)])),
        ("gap", ([(3, 100), (270, 300)], [(130, 200)])),
        ("capture", ([(140, 300)], [(0, 90)])),
    ],
)
def test_whole_blocks_of_padding_are_never_read(make, monkeypatch, cause, rows):
    monkeypatch.setattr(_packing, "may_read", lambda tensor: cause != "capture")
    real = real_spans(make, 300, *rows)
    blocks = [~block.any(dim=1, keepdim=True).expand_as(block) for block in real.split(128, dim=1)]
    learned = {"bias": make.normal(1, 2, 300, 300)} if cause == "bias" else {}
    check_with_poisoned_padding(make, real, 300, torch.cat(blocks, dim=1), **learned)


@SIDES
@pytest.mark.parametrize("queries", [9, LENGTH])
def test_cross_attention_skips_keys_and_keeps_every_query(make, calls, side, queries):
    """Equal lengths must not make the other text's padding pass for the queries' own."""
    real = batch(side)[1].bool().to(make.device)
    q, k, v = make.qkv(queries, LENGTH, batch=len(real))
    decoder = transformers.BertConfig(is_decoder=True, add_cross_attention=True)
    out = attend(
        q, k, v, mask_for(real, queries, masking_utils.bidirectional_mask_function, decoder)
    )
    oracle.Expectation(q, k, v, mask=real[:, None, None, :]).check(out)
    assert [call.pairs for call in calls] == [queries * real.sum()]


@pytest.mark.parametrize("padding", ["right", "left", "gaps"])
@pytest.mark.parametrize("name", ["gemma2", "bert", "modernbert"])
def test_skipping_padded_queries_changes_no_real_token(device, name, padding):
    run = logits_of_real_tokens(*batch(padding))
    assert_matches_eager(build(name), device, run, LAYERS, "tilewise_unpadded")


def test_an_encoder_that_reads_its_result_from_padding(device):
    torch.manual_seed(0)
    model = transformers.SiglipTextModel(transformers.SiglipTextConfig(**ENCODER))
    ids, mask = (tensor.to(device) for tensor in batch("right"))
    assert_matches_eager(
        model, device, lambda model: model(ids, mask).pooler_output, LAYERS, "tilewise_unpadded"
    )


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function.__name__ in ("tolist", "item", "nonzero", "__bool__", "__index__")
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("padding", ["none", "left", "right", "gaps"])
def test_the_layers_share_one_read_of_the_mask(padding):
    model = with_attention(build("llama"), "tilewise", "cpu", torch.float32)
    ids, mask = batch(padding)
    with HostReads() as reads:
        model(ids, attention_mask=mask)
    assert reads.count == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_replays_on_other_padding():
    model = build("llama")
    ours, eager = (with_attention(model, x, "cuda", torch.float32) for x in ("tilewise", "eager"))
    ids, mask = (tensor.cuda() for tensor in batch("none"))
    ours(ids, attention_mask=batch("gaps")[1].cuda(), use_cache=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(ids, attention_mask=mask, use_cache=False).logits
    for padding in ("left", "right", "gaps"):
        real = mask.copy_(batch(padding)[1]).bool()
        graph.replay()
        exact = eager(ids, attention_mask=mask).logits
        assert oracle.relative_error(logits[real], exact[real]) <= FLOAT32_AGREEMENT
