"""A score_mod that only adds a dense tensor runs as the built-in bias, with the same results."""

import pytest
import torch

import tilewise
from flex_variants import check_variant, heads_first
from inputs import Maker
from tilewise._flex import dense_bias, tracing
from tilewise._flex.tape import Tape

BATCH, HEADS, QUERIES, KEYS = 3, 2, 150, 200

# A tensor's shape, how it is read, and whether that is the built-in bias.
FORMS = {
    "whole": ((BATCH, HEADS, QUERIES, KEYS), lambda x, b, h, q, k: x[b, h, q, k], True),
    "by batch": ((BATCH, QUERIES, KEYS), lambda x, b, h, q, k: x[b][q, k], True),
    "constant index": ((1, HEADS, QUERIES, KEYS), lambda x, b, h, q, k: x[0, h, q, k], True),
    "larger": ((HEADS + 1, 256, 257), lambda x, b, h, q, k: x[h, q, k], True),
    "transposed": ((KEYS, QUERIES), lambda x, b, h, q, k: x[k, q], False),
    "heads first": ((HEADS, BATCH, QUERIES, KEYS), lambda x, b, h, q, k: x[h, b, q, k], False),
    "one of several": ((2, QUERIES, KEYS), lambda x, b, h, q, k: x[1, q, k], False),
    "index twice": ((QUERIES, QUERIES, KEYS), lambda x, b, h, q, k: x[q, q, k], False),
}


def is_found(score_mod, queries=QUERIES):
    tape = Tape(torch.device("cpu"), torch.float32)
    steps = tracing.score_tape(tape, score_mod)
    q, k = torch.empty(BATCH, queries, HEADS, 1), torch.empty(BATCH, KEYS, HEADS, 1)
    return dense_bias.find(steps, tape.tensors, q, k) is not None


@pytest.mark.parametrize("form", FORMS)
def test_which_forms_are_found(form):
    shape, read, expected = FORMS[form]
    values = torch.empty(shape)
    assert is_found(lambda score, *at: score + read(values, *at)) == expected
    assert is_found(lambda score, *at: read(values, *at) + score) == expected
    assert not is_found(lambda score, *at: score - read(values, *at))


def test_a_tensor_whose_indices_would_be_clamped_is_not():
    values = torch.empty(QUERIES, KEYS)
    assert not is_found(lambda score, b, h, q, k: score + values[q, k], QUERIES + 1)


@pytest.mark.parametrize("form", ["whole", "constant index", "larger", "transposed"])
def test_results_and_gradients_beside_a_mask(make, form):
    shape, read, _ = FORMS[form]
    values, lengths = make.normal(*shape), make.integers([KEYS, 70, 131])

    def build(learn):
        bias = learn(values)
        return lambda score, *at: score + read(bias, *at), lambda b, h, q, k: k < lengths[b]

    check_variant(make, heads_first(make, QUERIES, KEYS, batch=BATCH, heads=HEADS), build)


def test_a_finite_float64_bias_stays_finite_either_way(device):
    q, k, v = heads_first(Maker(device, torch.float32), 4, 4)
    lowest = torch.full((4, 4), torch.finfo(torch.float64).min, dtype=torch.float64, device=device)
    for score_mod in (
        lambda score, b, h, q, k: score + lowest[q, k],
        lambda score, b, h, q, k: score + lowest[q, k] * 1,
    ):
        out = tilewise.flex_attention(q, k, v, score_mod)
        torch.testing.assert_close(out, v.mean(dim=2, keepdim=True).expand_as(out))
