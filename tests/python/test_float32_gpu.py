"""FP32 on a GPU: as accurate as FP32, and in TF32 only where PyTorch allows that."""

from functools import partial

import pytest
import torch

import oracle
import paths
import test_backward_hard_cases as backward_cases
import test_backward_rules as backward_rules
import test_hard_cases as forward_cases
import test_paged_hard_cases as paged_cases
import test_rules as forward_rules
import tilewise
from engines import eager_greedy, new_tokens, overlapping_prompts, small_model, tokens
from inputs import Maker, check_attention, laid_out, run_python
from models import FLOAT32_AGREEMENT, with_attention
from paged_inputs import Sequences, attend, every_feature
from tilewise.flash_attn import flash_attn_func
from training import assert_same_bits, check_both_passes, gradients, named, random_d_out

DEVICE = "cuda"
on_gpu = pytest.mark.gpu
# TF32 has FP16's digits, so it errs a hundred times more than FP32 and less than BF16.
TF32_ERRORS = (2e-5, 2e-3)


@pytest.fixture
def gpu():
    return Maker(DEVICE, torch.float32, paths.Path(DEVICE))


@pytest.fixture
def precision():
    matmul = torch.backends.cuda.matmul
    usual = matmul.fp32_precision
    yield partial(setattr, matmul, "fp32_precision")
    matmul.fp32_precision = usual


def qkv(make, batch=2, **dims):
    return make.qkv(201, 333, batch=batch, heads=4, kv_heads=2, **dims)


OPTIONS = {
    "plain": lambda make: {},
    "causal": lambda make: {"causal": True, "scale": -0.2},
    "window": lambda make: {"window": (70, 9), "key_lengths": make.integers([333, 150])},
    "softcap_alibi_sinks": every_feature,
    "bias_mask": lambda make: {"bias": make.normal(4, 201, 333), "mask": make.coin(2, 1, 1, 333)},
    "dropout": lambda make: {"dropout": 0.2},
}


@on_gpu
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(gpu, option):
    check_both_passes(gpu, named(qkv(gpu), **OPTIONS[option](gpu)))


@on_gpu
@pytest.mark.sanitizer
def test_packed(gpu):
    offsets = {"q_offsets": gpu.offsets([13, 0, 188]), "k_offsets": gpu.offsets([130, 3, 200])}
    check_both_passes(gpu, named(qkv(gpu, batch=None), causal=True, **offsets))


@on_gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (192, 128), (256, 256)])
def test_head_dimensions(gpu, dim, value_dim):
    check_both_passes(gpu, named(qkv(gpu, dim=dim, value_dim=value_dim), causal=True))


@on_gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", ["odd_start", "spaced"])
def test_odd_dimensions_and_strides(gpu, layout):
    check_both_passes(gpu, named([laid_out(x, layout) for x in qkv(gpu, dim=37)]))


@on_gpu
def test_long_sums(gpu):
    check_attention(*gpu.qkv(201, 20_000, heads=4, kv_heads=2))


@on_gpu
def test_deterministic_gradients_repeat(gpu):
    arguments = named(qkv(gpu), deterministic=True)
    check_both_passes(gpu, arguments)
    d_out = random_d_out(gpu, arguments)
    assert_same_bits(gradients(arguments, d_out), gradients(arguments, d_out))


HARD_CASES = [
    (forward_cases.test_a_row_hidden_by_a_boolean_mask_is_zero,),
    (forward_cases.test_a_bias_may_hide_the_first_tiles_of_a_row,),
    (forward_cases.test_the_most_negative_bias_everywhere_hides_nothing,),
    (forward_cases.test_causal_aligns_bottom_right,),
    (forward_cases.test_seven_heads_share_one_causal_kv_head, 3),
    (forward_cases.test_nan_in_a_query_stays_in_its_row,),
    (forward_cases.test_packed_sequences_without_queries_or_keys,),
    (forward_cases.test_merging_two_empty_results,),
    (forward_cases.test_more_splits_than_keys,),
    (forward_cases.test_a_sink_counts_once_however_keys_are_split, 2),
    (forward_rules.test_any_finite_scores, 1e9, 1),
    (forward_rules.test_any_finite_scores, 3e35, -1),
    (forward_rules.test_scores_that_rise_from_tile_to_tile,),
    (forward_rules.test_zero_and_negative_scales, 0.0),
    (forward_rules.test_nan_in_a_visible_value_reaches_its_column,),
    (backward_cases.test_a_row_hidden_by_a_boolean_mask_has_no_gradient,),
    (backward_cases.test_the_most_negative_bias_everywhere_hides_nothing,),
    (backward_cases.test_causal_aligns_bottom_right,),
    (backward_cases.test_nan_in_a_query_stays_in_its_row_of_dq,),
    (backward_cases.test_packed_sequences_without_queries_or_keys,),
    (backward_cases.test_a_loss_on_the_lse_alone,),
    (backward_rules.test_any_finite_scores, 1e9, 1),
    (backward_rules.test_any_finite_scores, 3e35, -1),
    (backward_rules.test_one_hot_rows_magnify_no_rounding_error,),
    (backward_rules.test_memory_past_a_key_length_changes_nothing, False, torch.nan),
    (paged_cases.test_unused_slots_change_no_bit, (4, 0), 17),
    (paged_cases.test_sequences_without_queries_or_keys,),
]


def name_of(case):
    test, *arguments = case
    return "-".join([test.__module__, test.__name__, *map(str, arguments)]).replace("test_", "")


@on_gpu
@pytest.mark.parametrize("case", HARD_CASES, ids=name_of)
def test_hard_cases(gpu, case):
    test, *arguments = case
    test(gpu, *arguments)


@on_gpu
@pytest.mark.sanitizer
def test_pages(gpu):
    sequences = Sequences.random(gpu, [1, 150, 0, 4], [700, 410, 9, 129])
    sequences.check(sequences.paged(page_size=3), causal=True, **every_feature(gpu))
    decodes = Sequences.random(gpu, [1] * 16, list(range(1, 1600, 100)))
    decodes.check(decodes.paged(packed=False))


@on_gpu
def test_the_drop_ins(gpu):
    tensors = qkv(gpu)
    expectation = oracle.Expectation(*tensors)
    expectation.check(flash_attn_func(*tensors))
    heads_first = (x.transpose(1, 2) for x in tensors)
    out = tilewise.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    expectation.check(out.transpose(1, 2))


@on_gpu
@torch.no_grad()
def test_a_model_through_transformers_and_the_engine():
    model, ids = small_model("llama"), torch.tensor([tokens(40)], device=DEVICE)
    ours, eager = (with_attention(model, x, DEVICE, torch.float32) for x in ("tilewise", "eager"))
    assert oracle.relative_error(ours(ids).logits, eager(ids).logits) <= FLOAT32_AGREEMENT

    prompts = overlapping_prompts()
    requests = tilewise.Engine(eager, pages=100, max_sequences=8).generate(
        prompts, max_new_tokens=8
    )
    assert new_tokens(requests) == [eager_greedy(model, prompt, 8) for prompt in prompts]


def is_tf32(result, exact):
    error = oracle.relative_error(result, exact)
    assert error < TF32_ERRORS[1]
    return error > TF32_ERRORS[0]


@on_gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("forward", "backward"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_both_passes_take_the_precision_set_for_forward(
    gpu, precision, compiled, forward, backward
):
    run = tilewise.attention
    if compiled:
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    tensors, d_out = [x.requires_grad_() for x in qkv(gpu)], gpu.normal(2, 201, 4, 64)
    precision(forward)
    out = run(*tensors)
    precision(backward)
    found = (out, *torch.autograd.grad(out, tensors, d_out))
    exact = oracle.attention(*tensors)[0]
    wanted = (exact, *torch.autograd.grad(exact, tensors, d_out.double()))
    assert [is_tf32(*pair) for pair in zip(found, wanted, strict=True)] == [forward == "tf32"] * 4


@on_gpu
def test_calls_over_pages_follow_the_setting(gpu, precision):
    sequences = Sequences.random(gpu, [150], [150])
    q, k, v = sequences.q, sequences.k, sequences.v
    exact = sequences.expectation(causal=True).out
    cache = tilewise.PagedKVCache(1, 2, 64, pages=10, dtype=torch.float32, device=DEVICE)
    step = cache.append([cache.add()], counts=[150])
    for setting in ("tf32", "ieee"):
        precision(setting)
        assert is_tf32(attend(sequences.paged(), causal=True)[0], exact) == (setting == "tf32")
        assert is_tf32(step.attention(0, q, k, v), exact) == (setting == "tf32")


def test_every_way_of_allowing_tf32_is_seen():
    """With fake tensors, which need no GPU, and in a new process, as some settings stick."""
    program = """
        import torch, tilewise
        from torch._subclasses import FakeTensorMode
        from tilewise import _torch_compile, _torch_operators

        arguments = torch.ops.tilewise.attention.default._schema.arguments
        place = [argument.name for argument in arguments].index("allow_tf32")

        def reaches_operator(device="cuda", dtype=torch.float32):
            _torch_operators.attention = lambda *call: (call[place], None, None)
            with FakeTensorMode():
                x = torch.empty(1, 2, 1, 8, device=device, dtype=dtype)
                return tilewise.attention(x, x, x)

        compiled = torch.compile(
            lambda x: x + _torch_compile.matmuls_allow_tf32(), backend="eager", fullgraph=True
        )

        def expect(allowed):
            assert reaches_operator() is allowed
            assert compiled(torch.zeros(())) == allowed

        matmul = torch.backends.cuda.matmul
        expect(False)
        torch.backends.fp32_precision = "tf32"
        expect(True)
        assert not reaches_operator(device="cpu") and not reaches_operator(dtype=torch.float16)
        torch.backends.fp32_precision = "none"
        for allowed in (True, False):
            matmul.allow_tf32 = allowed
            expect(allowed)
        for level in ("high", "highest", "medium"):
            torch.set_float32_matmul_precision(level)
            expect(level != "highest")
        matmul.fp32_precision = "ieee"
        expect(False)
        print("seen")
    """
    assert run_python(program) == "seen"
