"""How the engine chooses tokens, and turns them into text."""

import random

import pytest
import tokenizers
import torch
import transformers

from engines import new_tokens, overlapping_prompts, small_model, tokens
from tilewise import Engine
from tilewise._engine.sampling import Draw, choose
from tilewise._engine.text import TextStream

DRAWS = 6000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, None, 1), (0.5, None, 1), (2, 3, 1), (1, None, 0.8), (3, 5, 0.6), (1, 99, 1e-9)],
)
def test_frequencies_follow_transformers_distribution(device, temperature, top_k, top_p):
    logits = torch.tensor([[0.3, 2.0, -1.0, 1.2, -torch.inf, 0.0, 1.5, -2.5]])
    scores = logits / temperature
    scores = transformers.TopKLogitsWarper(top_k or 8)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    draws = {
        row: Draw(temperature, top_k, top_p, row % 10, row // 10 % 10, row // 100)
        for row in range(DRAWS)
    }
    chosen = choose(logits.expand(DRAWS, -1).to(device), draws).cpu()
    seen = chosen.bincount(minlength=8) / DRAWS
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_greedy_and_nearly_greedy_rows_among_sampled_ones(device):
    logits = torch.randn(4, 5000).to(device)
    draws = {1: Draw(1e-300, None, 0.5, 0, 0, 0), 2: Draw(1e300, 1, 1, 0, 0, 0)}
    chosen = choose(logits, draws | {3: Draw(5, None, 1, 0, 0, 0)})
    assert (chosen == logits.argmax(1)).tolist() == [True, True, True, False]


def test_a_seed_gives_the_same_samples_whatever_else_happens():
    model, prompt = small_model("llama"), tokens(30)
    settings = {"max_new_tokens": 30, "temperature": 0.9, "top_p": 0.95, "n": 3}
    quiet = Engine(model, pages=50)
    alone = new_tokens(quiet.generate([prompt], seed=7, **settings))
    others = [quiet.generate([prompt], seed=seed, **settings)[0] for seed in (8, None, None)]
    assert len({tuple(each) for each in alone + new_tokens(others)}) == 12

    busy = Engine(model, pages=24, page_size=4, step_tokens=9)
    for other in overlapping_prompts():
        busy.submit(other, max_new_tokens=20, top_k=5)
    assert new_tokens(busy.generate([prompt], seed=7, **settings)) == alone
    assert busy.statistics().preemptions > 0


def byte_level():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["the cat é 日本 the end"] * 3, 275, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer)


def byte_fallback():
    """Like Llama 2's: a leading space is dropped, and rare characters are spelt in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecand"]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, "▁t", "▁c"])}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "t"), ("▁", "c")])


def streamed(tokenizer, prompt, continuation, stop=()):
    stream, pieces = TextStream(tokenizer, prompt, stop), []
    for token in continuation:
        if not stream.stopped:
            pieces.append(stream.add(token))
    return [*pieces, stream.finish()]


@pytest.mark.parametrize("make_tokenizer", [byte_level, byte_fallback])
def test_streamed_text_continues_the_prompt_in_whole_characters(make_tokenizer):
    tokenizer, chance = make_tokenizer(), random.Random(0)
    words = [" the", " cat", "é", "日本語", "🙂", " ", "\n"]
    for _ in range(200):
        opening = "the" + "".join(chance.choices(words, k=4)) + "é"
        rest = "".join(chance.choices(words, k=6))
        prompt = tokenizer.encode(opening, add_special_tokens=False)
        whole = tokenizer.encode(opening + rest, add_special_tokens=False)
        assert "".join(streamed(tokenizer, prompt, whole[len(prompt) :])) == rest


def test_a_character_that_is_cut_off_is_marked():
    tokenizer = byte_level()
    assert "".join(streamed(tokenizer, [1], tokenizer.encode("a🙂")[:-1])) == "a\ufffd"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["t é"], "the ca"),
        (["end", "at"], "the c"),
        (["the"], ""),
        (["cat!", "end."], "the cat é the end"),
    ],
)
def test_text_ends_before_a_stop_string_and_never_shows_a_part_of_it(stop, expected):
    tokenizer = byte_level()
    assert (
        "".join(streamed(tokenizer, [1], tokenizer.encode("the cat é the end"), stop)) == expected
    )
