"""What the CPU's narrow layout must do as well as its wide one."""

import pytest
import torch

import tilewise
from paths import CPU_PATHS, as_parameters

on_every_path = pytest.mark.parametrize("path", as_parameters(CPU_PATHS))


@on_every_path
@pytest.mark.parametrize("queries", [1, 3])
def test_a_wide_heads_scores_are_summed_in_enough_chains(path, queries):
    # Each chain of products that are all 1 + 2^-19 is exact while it has at most 32 of them.
    q = torch.ones(1, queries, 1, 256)
    k = torch.full((1, 1, 1, 256), 1 + 2**-19)
    with path.forced():
        lse = tilewise.attention(q, k, k, scale=1.0, return_lse=True)[1]
    assert (lse == 256 + 2**-11).all()


@on_every_path
@pytest.mark.parametrize("queries", [1, 5, 16])
def test_a_head_skips_the_blocks_that_only_its_neighbours_list(path, queries):
    q, k, v = (torch.randn(1, length, 4, 16) for length in (queries, 512, 512))
    own_block = torch.eye(4, dtype=torch.bool)
    v = v.where(own_block.repeat_interleave(128, 0)[None, :, :, None], torch.nan)
    with path.forced():
        assert tilewise.attention(q, k, v, block_mask=own_block[None, :, None]).isfinite().all()
