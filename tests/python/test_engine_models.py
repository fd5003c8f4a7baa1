"""The engine computes what Transformers does, for each family of models."""

import copy
import functools
import warnings

import pytest
import torch
import transformers

import oracle
from engines import (
    FAMILIES,
    eager_greedy,
    eager_logits,
    new_tokens,
    overlapping_prompts,
    small_model,
    steps_with_logits,
    tokens,
)
from models import FLOAT32_AGREEMENT
from tilewise import Engine, _core

COUNT = 24
CONDITIONS = {
    "roomy": {"pages": 100},
    "chunked": {"pages": 100, "page_size": 5, "step_tokens": 7},
    "tight": {"pages": 22, "page_size": 4, "step_tokens": 16},
}


@functools.cache
def model_and_answers(family):
    model = small_model(family)
    return model, [eager_greedy(model, prompt, COUNT) for prompt in overlapping_prompts()]


def assert_within_twice_eagers_error(model, requests, steps):
    exact = eager_logits(copy.deepcopy(model).float(), requests)
    standard = eager_logits(model, requests)
    for places, logits in steps:
        error = oracle.relative_error(logits, exact(places))
        assert error <= 2 * oracle.relative_error(standard(places), exact(places))


def pad_decodes(engine):
    """As on a GPU, but with nothing captured."""
    engine._runner.record_decodes(8, 100, lambda compute: compute)


@pytest.mark.parametrize("condition", [*CONDITIONS, "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_eager(family, condition):
    model, answers = model_and_answers(family)
    engine = Engine(model, **CONDITIONS.get(condition, CONDITIONS["tight"]))
    if condition == "padded":
        pad_decodes(engine)
    calls = _core.call_count()
    requests = [engine.submit(prompt, max_new_tokens=COUNT) for prompt in overlapping_prompts()]
    steps = steps_with_logits(engine)

    assert new_tokens(requests) == answers
    assert _core.call_count() >= calls + 2 * len(steps)
    exact = eager_logits(model, requests)
    for places, logits in steps:
        assert oracle.relative_error(logits, exact(places)) <= FLOAT32_AGREEMENT
    state = engine.statistics()
    assert state.reused_tokens > 0
    assert (state.preemptions > 0) == (condition in ("tight", "padded"))
    assert state.used_pages == 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "mistral", "gemma2"])
def test_bfloat16_logits_of_every_step(family, device):
    model = small_model(family).to(device, torch.bfloat16)
    engine = Engine(model, pages=8, step_tokens=32, max_sequences=8)
    prompts = overlapping_prompts() * 2
    requests = [engine.submit(prompt, max_new_tokens=40) for prompt in prompts]
    steps = steps_with_logits(engine)

    assert_within_twice_eagers_error(model, requests, steps)
    state = engine.statistics()
    assert min(state.reused_tokens, state.preemptions) > 0


@pytest.mark.gpu
def test_many_sequences_on_one_prefix_replay_a_graph_and_wait_once():
    model = small_model("llama").to("cuda", torch.bfloat16)
    engine = Engine(model, max_sequences=40)
    requests = [
        engine.submit(tokens(200) + tokens(3, seed), max_new_tokens=4 + seed, top_p=0.9, seed=seed)
        for seed in range(40)
    ]
    step, waits, calls = engine.step, [], []

    def watched_step():
        before = _core.call_count()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                updates = step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(each.message) for each in caught))
        calls.append(_core.call_count() - before)
        return updates

    engine.step = watched_step
    steps = steps_with_logits(engine)
    assert max(waits) == 1
    assert calls[0] > 0
    assert set(calls[2:]) == {0}
    assert_within_twice_eagers_error(model, requests, steps)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_model_is_left_as_it_was(family):
    model, answers = model_and_answers(family)
    prompt = overlapping_prompts()[0]
    before = copy.deepcopy(model)
    engine = Engine(model, pages=10)
    request = engine.submit(prompt, max_new_tokens=COUNT)
    engine.step()
    assert eager_greedy(model, prompt, COUNT) == answers[0]
    try:
        model.train()
        list(engine.stream())
        assert model.training
    finally:
        model.eval()
    assert new_tokens([request]) == answers[:1]
    assert model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_gemma2_with_the_unscaled_embedding_of_early_transformers_5():
    model, answers = model_and_answers("gemma2")
    model = copy.deepcopy(model)
    model.model.embed_tokens = torch.nn.Embedding.from_pretrained(model.model.embed_tokens.weight)
    requests = Engine(model, pages=40).generate(overlapping_prompts(), max_new_tokens=COUNT)
    assert new_tokens(requests) == answers


def test_a_window_in_every_layer_lets_a_sample_outgrow_the_pool():
    model = small_model("mistral", sliding_window=9)
    requests = Engine(model, pages=6, page_size=4).generate([tokens(100)], max_new_tokens=30)
    assert new_tokens(requests) == [eager_greedy(model, tokens(100), 30)]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2_moe", {"num_experts": 2, "num_experts_per_tok": 1}, "architecture is 'qwen2_moe'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "is 'dynamic'"),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "factor": 2.0,
                    **{name: [1.0] * 32 for name in ("short_factor", "long_factor")},
                }
            },
            "is 'longrope'",
        ),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_other_models_are_refused_by_name(family, changes, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(small_model(family, **changes))


def test_a_model_must_be_whole_and_of_a_supported_type():
    model = small_model("llama")
    with pytest.raises(
        ValueError, match="is a LlamaModel; it must be Transformers' LlamaForCausalLM"
    ):
        Engine(model.model)
    with pytest.raises(ValueError, match="go with a model's name"):
        Engine(model, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match=r"type is torch\.float64"):
        Engine(model.double())


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_greedy_output_equals_eager(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    opening = "The tide went out so far that the children walked to the island and"
    texts = [f"{opening} back", f"{opening} found a crab that", "Water boils at"]
    prompts = [tokenizer.encode(text) for text in texts]
    answers = [eager_greedy(model, prompt, 12) for prompt in prompts]
    for limits in ({}, {"pages": 11, "page_size": 4, "step_tokens": 8}):
        engine = Engine(model, tokenizer, **limits)
        requests = engine.generate(texts, max_new_tokens=12)
        assert new_tokens(requests) == answers
        for text, prompt, request in zip(texts, prompts, requests, strict=True):
            (sample,) = request.samples
            whole = tokenizer.decode(prompt + sample.tokens, skip_special_tokens=True)
            assert text + sample.text == whole
    assert min(engine.statistics().reused_tokens, engine.statistics().preemptions) > 0
