import numpy as np
import pytest
import torch

import oracle
import tilewise
from inputs import run_python
from tilewise import layouts


def picture(blocks):
    assert (blocks.dtype, blocks.shape[:2]) == (np.bool_, (1, 1))
    return " ".join("".join(".#"[int(shown)] for shown in row) for row in blocks[0, 0])


@pytest.mark.parametrize(
    ("length", "window", "global_tokens"), [(100, 0, 0), (96, 16, 1), (90, 17, 16), (130, 1, 33)]
)
def test_local_is_the_fewest_blocks_that_hold_its_tokens(length, window, global_tokens):
    q, k = np.indices((length, length))
    seen = (abs(q - k) <= window) | (q < global_tokens) | (k < global_tokens)
    expected = np.zeros((-(-length // 16),) * 2, bool)
    expected[q[seen] // 16, k[seen] // 16] = True
    found = layouts.local(length, window, global_tokens=global_tokens, block_size=16)
    assert picture(found) == picture(expected[None, None])


def test_strided():
    assert picture(layouts.strided(700, 256)) == "###.#. ####.# #####. .##### #.#### .#.###"


def test_butterfly():
    assert picture(layouts.butterfly(6 * 128)) == "###.#. ##.#.# #.##.. .###.. #...## .#..##"


def test_documents_may_be_empty_and_the_last_may_end_inside_a_block():
    assert picture(layouts.documents([128, 0, 64, 70], block_size=64)) == (
        "##... ##... ..#.. ...## ...##"
    )
    assert layouts.documents([]).shape == (1, 1, 0, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layouts.documents([100, 156]), ValueError, "token 100.*q_offsets.*flex_attention"),
        (lambda: layouts.strided(512, 100), ValueError, "stride is 100"),
        (lambda: layouts.strided(512, 0), ValueError, "stride is 0"),
        (lambda: layouts.local(512, -1), ValueError, "window is -1"),
        (lambda: layouts.butterfly(512.0), TypeError, "length is 512.0"),
        (lambda: layouts.butterfly(512, block_size=24), ValueError, "block_size is 24"),
        (lambda: layouts.butterfly(512, like="cuda"), TypeError, "like is a str"),
    ],
)
def test_wrong_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_attention_takes_a_layout_made_like_its_inputs(make):
    q, k, v = make.qkv(300, 300, batch=2, heads=2)
    blocks = layouts.documents([128, 172], like=q)
    second = torch.arange(300, device=make.device) >= 128
    expected = oracle.Expectation(q, k, v, causal=True, mask=second[:, None] == second)
    expected.check(tilewise.attention(q, k, v, causal=True, block_mask=blocks))


def test_layouts_need_only_numpy():
    program = """
        import sys, numpy, tilewise

        q = numpy.ones((1, 512, 1, 8), numpy.float32)
        out = tilewise.attention(q, q, q, block_mask=tilewise.layouts.butterfly(512, like=q))
        print(out.mean(), "torch" in sys.modules)
    """
    assert run_python(program) == "1.0 False"
