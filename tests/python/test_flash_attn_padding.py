import pytest
import torch

import oracle
from tilewise.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func

MASK = [[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]]


@pytest.fixture
def tokens(device):
    return torch.arange(12.0, device=device).view(3, 4, 1).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpadding_and_padding_again(tokens, dtype):
    mask = tokens.new_tensor(MASK, dtype=dtype)
    packed, indices, offsets, longest, used = bert_padding.unpad_input(tokens, mask)
    assert packed.flatten().tolist() == indices.tolist() == [1, 2, 8, 9, 11]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert offsets.dtype == used.dtype == torch.int32

    padded = bert_padding.pad_input(packed, indices, 3, 4)
    assert torch.equal(padded, tokens * mask[..., None])
    padded.backward(tokens.detach())
    assert torch.equal(tokens.grad, padded)


def test_unused_slots_are_packed_but_not_counted(tokens):
    mask = tokens.new_tensor(MASK, dtype=torch.int64)
    unused = torch.zeros_like(mask)
    unused[0, 3] = 1
    _, indices, offsets, _, used = bert_padding.unpad_input(tokens, mask, unused)
    assert indices.tolist() == [1, 2, 3, 8, 9, 11]
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 3, 6], [2, 0, 3])


def test_several_sequences_in_a_row(tokens):
    lengths = tokens.new_tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]], dtype=torch.int64)
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    packed, indices, offsets, longest = unpad(tokens, lengths)
    assert packed.flatten().tolist() == indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 7], 4)
    with pytest.raises(ValueError, match="more than the 4 tokens"):
        unpad(tokens, lengths + 1)


def test_both_results_of_a_residual_index_have_gradients(tokens):
    rows, whole = bert_padding.index_first_axis_residual(tokens, tokens.new_tensor([2]).long())
    (2 * rows.sum() + whole.sum()).backward()
    assert tokens.grad[:, 0, 0].tolist() == [1, 1, 3]


def test_a_mask_of_another_shape_is_refused(tokens):
    with pytest.raises(ValueError, match=r"attention_mask has shape \(4, 3\)"):
        bert_padding.unpad_input(tokens, tokens.new_ones(4, 3))


def test_a_padded_batch_through_packed_attention(make):
    tensors, mask = make.qkv(40, 40, batch=3, heads=2), make.coin(3, 40)
    packed, indices, offsets, longest, _ = bert_padding.unpad_input(torch.stack(tensors, 2), mask)
    out = flash_attn_varlen_qkvpacked_func(packed, offsets, longest, causal=True)
    visible = mask[:, None, :, None] & mask[:, None, None]
    expectation = oracle.Expectation(*tensors, mask=visible, causal=True)
    expectation.check(bert_padding.pad_input(out, indices, 3, 40))
