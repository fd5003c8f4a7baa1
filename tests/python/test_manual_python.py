"""Runs every Python example of the manual. A fragment is given the names that it assumes."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

import tilewise
from inputs import run_python
from manual import PAGES, blocks
from tilewise import _core


def operands(*shape):
    return dict(zip("qkv", torch.randn(3, *shape), strict=True))


def in_fp8():
    names = {name: x.bfloat16() for name, x in operands(1, 64, 2, 64).items()}
    names |= {f"{name}8": x.to(torch.float8_e4m3fn) for name, x in names.items()}
    return names | {f"{name}_scale": torch.ones(2) for name in "qkv"}


def pool(heads, dim):
    k_pages, v_pages = torch.zeros(2, 4, 16, heads, dim)
    cos, sin = torch.rand(2, 8, dim // 2)
    return operands(1, 3, heads, dim) | {
        "k_pages": k_pages,
        "v_pages": v_pages,
        "table": torch.tensor([[2, 0]]),
        "lengths": torch.tensor([5]),
        "slots": torch.tensor([[34, 35, 36]]),
        "positions": torch.tensor([[2, 3, 4]]),
        "cos": cos,
        "sin": sin,
        "scale": 0.1,
    }


def small_model():
    return {
        "layers": 2,
        "kv_heads": 1,
        "head_dim": 16,
        "device": "cpu",
        "prompt": [1, 2, 3],
        "project": lambda layer, positions: torch.randn(3, len(positions), 1, 16).bfloat16(),
    }


def latent_model():
    return operands(3, 1, 576) | {"layers": 1, "layer": 0, "prompt": [1, 2, 3], "scale": 0.1}


def graph_on_the_cpu():
    """Capturing records nothing, and a replay runs the layers again."""
    cache, steps = tilewise.PagedKVCache(1, 1, 16, pages=8), []

    def run_layers(step):
        steps.append(step)
        step.attention(0, *torch.randn(3, 64, 1, 16))

    return {
        "torch": SimpleNamespace(cuda=SimpleNamespace(graph=contextlib.nullcontext)),
        "graph": SimpleNamespace(replay=lambda: run_layers(steps[0])),
        "cache": cache,
        "run_layers": run_layers,
        "batches": [([cache.add()], [[7]])] * 2,
    }


# By a piece of the example's text. The first that matches counts.
GIVEN = {
    "window=(1023, 0)": lambda: operands(1, 64, 2, 16),
    "two sequences; q is": lambda: operands(1000, 1, 16),
    "q8, k8, v8": in_fp8,
    "layouts.butterfly": lambda: operands(1, 4096, 1, 16),
    "layouts.local": lambda: operands(1, 1024, 1, 16),
    "tilewise.merge": lambda: operands(1, 64, 2, 16) | {"n": 20},
    "k_pages[..., :512]": lambda: pool(1, 576),
    "append_kv": lambda: pool(2, 16),
    "project(layer": small_model,
    "latent=True": latent_model,
    "fixed_step": graph_on_the_cpu,
    "import scaled_dot": lambda: operands(1, 2, 64, 16),
    "import flex_attention": lambda: (
        operands(1, 2, 64, 16) | {"softcap": lambda score, *_: score.tanh(), "blocks": None}
    ),
}


def examples():
    for page in PAGES:
        found = blocks(page, "python")
        # The README's examples follow on from each other.
        for index, text in enumerate(["".join(found)] if page.stem == "README" else found):
            downloads = "from_pretrained" in text or "Engine(" in text
            marks = [pytest.mark.pretrained] if downloads else []
            if "init_process_group" not in text:
                yield pytest.param(text, id=f"{page.stem}-{index}", marks=marks)


@pytest.fixture(autouse=True)
def _flash_attn_is_given_back(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.mark.filterwarnings("ignore:Transformers has been imported")
@pytest.mark.parametrize("text", list(examples()))
def test_an_example_runs_on_our_kernels(text):
    given = next((make() for piece, make in GIVEN.items() if piece in text), {})
    names = {"torch": torch, "tilewise": tilewise} | given
    calls = _core.call_count()
    exec(text, names)
    if "model" in names:
        names["model"](torch.tensor([[1, 2]]))
    if "flash_attn_func" in names:
        names["flash_attn_func"](**operands(1, 4, 1, 16))
    assert _core.call_count() > calls or names["k_pages"].any()  # an append is not counted


def test_the_ring_example_runs_on_one_rank():
    (text,) = (x for page in PAGES for x in blocks(page, "python") if "init_process_group" in x)
    check = (
        "import tilewise; print(torch.dist(whole, tilewise.attention(q, k, v, causal=True)).item())"
    )
    alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    assert float(run_python(text + check, GLOO_SOCKET_IFNAME="lo", **alone).split()[-1]) < 1e-3
