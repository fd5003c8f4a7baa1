"""Seeded random calls over pages, against the oracle."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import paths
from inputs import LAYOUTS, Maker, laid_out
from paged_inputs import POOL_LAYOUTS, TABLE_LAYOUTS, Sequences, attend
from random_calls import Family, dims, lengths, window_sides

FEATURES = ("float8", "softcap", "alibi_slopes", "sinks")
TREE_FEATURES = ("float8", "softcap", "tree_mask", "sinks")


@dataclass(frozen=True)
class Case:
    family: Family
    q_lengths: list
    k_lengths: list
    kv_heads: int
    group: int
    paging: dict
    q_layout: str
    options: dict
    slopes_by_sequence: bool
    tree_width: int
    seed: int


@st.composite
def families(draw):
    dim, dtype = draw(dims), draw(st.sampled_from(paths.CPU_DTYPES))
    names = draw(st.sampled_from([FEATURES, FEATURES, TREE_FEATURES]))[dtype == torch.float64 :]
    features = tuple(name for name in names if draw(st.booleans()))
    return Family(dtype, dim, draw(st.just(dim) | dims), features)


@st.composite
def cases(draw, family, *, most_rows, most_keys, layouts):
    packed, sequences = draw(st.booleans()), draw(st.integers(1, 6))
    group = draw(st.sampled_from([1, 4, 8]) | st.integers(1, 40))
    chunks = st.one_of(st.just(1), st.integers(0, 9), st.integers(1, most_rows // group))
    q_lengths = [draw(chunks) for _ in range(sequences)] if packed else [draw(chunks)] * sequences
    kv_heads = draw(st.integers(1, 3))
    # The oracle copies the keys for each query head, so wide calls get fewer.
    width = kv_heads * group * (family.dim + family.value_dim)
    earlier = st.one_of(lengths, lengths, st.integers(-3, 20), st.integers(300, most_keys))
    earlier = earlier.map(lambda keys: min(keys, 2 * most_keys**2 // width))
    options = {
        "causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, None, 0.02, 0.5])),
        "batch_invariant": draw(st.sampled_from([False, False, False, True])),
    }
    if "tree_mask" not in family.features:
        options["window"] = draw(st.none() | st.tuples(window_sides, window_sides))
    if "softcap" in family.features:
        options["softcap"] = draw(st.sampled_from([0.5, 5.0, 50.0]))
    starts = st.lists(st.integers(0, 70), min_size=sequences, max_size=sequences)
    paging = {
        "page_size": draw(st.sampled_from([16, 16, 1, 3, 4, 8, 48, 64, 256])),
        "packed": packed,
        "left": (options.get("window") or (None,))[0],
        "starts": draw(st.one_of(st.none(), st.none(), starts)),
        "layout": draw(st.sampled_from(layouts)),
        "table_layout": draw(st.sampled_from(TABLE_LAYOUTS)),
        "index_dtype": draw(st.sampled_from([torch.int32, torch.int64])),
    }
    return Case(
        family=family,
        q_lengths=q_lengths,
        k_lengths=[max(queries + draw(earlier), 0) for queries in q_lengths],
        kv_heads=kv_heads,
        group=group,
        paging=paging,
        q_layout=draw(st.sampled_from([name for name in layouts if name in LAYOUTS])),
        options=options,
        slopes_by_sequence=draw(st.booleans()),
        tree_width=draw(st.just(max(*q_lengths, 1)) | st.integers(1, 70)),
        seed=draw(st.integers(0, 2**16)),
    )


def check(case, device):
    family, heads = case.family, case.kv_heads * case.group
    make = Maker(device, family.dtype, seed=case.seed)

    def draw():
        sequences = Sequences.random(
            make,
            case.q_lengths,
            case.k_lengths,
            heads=heads,
            kv_heads=case.kv_heads,
            float8="float8" in family.features,
            dim=family.dim,
            value_dim=family.value_dim,
        )
        inputs, options = sequences.paged(**case.paging), dict(case.options)
        if "alibi_slopes" in family.features:
            shape = (len(case.q_lengths), heads) if case.slopes_by_sequence else (heads,)
            options["alibi_slopes"] = make.normal(*shape, dtype=torch.float32).abs() / 8
        if "sinks" in family.features:
            options["sinks"] = make.normal(heads, dtype=torch.float32) * 2
        if "tree_mask" in family.features:
            options["tree_mask"] = make.coin(*inputs.q.shape[:-2], case.tree_width, probability=0.5)
        inputs = inputs._replace(q=laid_out(inputs.q, case.q_layout))
        return *attend(inputs, **options), sequences.expectation(**options)

    oracle.check_enough_rows(draw)


@pytest.mark.parametrize("cpu_path", paths.as_parameters(paths.CPU_PATHS))
@settings(max_examples=40)
@given(data=st.data())
def test_any_call_on_the_cpu(cpu_path, data):
    strategy = cases(data.draw(families()), most_rows=200, most_keys=700, layouts=POOL_LAYOUTS)
    with cpu_path.forced():
        check(data.draw(strategy), "cpu")


# Each family costs compilations, so the GPU takes a fixed list of them.
EVERY_PATH = [
    Family(torch.bfloat16, 128, 128),
    Family(torch.bfloat16, 128, 128, ("float8",)),
    Family(torch.float16, 64, 64, FEATURES[1:]),
    Family(torch.bfloat16, 64, 64, ("tree_mask",)),
]
CHOSEN_PATH = [
    Family(torch.bfloat16, 64, 64),
    Family(torch.bfloat16, 256, 256),
    Family(torch.float16, 64, 64, TREE_FEATURES),
    Family(torch.bfloat16, 256, 256, FEATURES),
    Family(torch.bfloat16, 192, 128, ("softcap", "sinks")),
    Family(torch.float16, 80, 80, ("float8", "alibi_slopes")),
    Family(torch.float16, 33, 250),
    Family(torch.bfloat16, 1, 7, ("float8",)),
]
ALIGNED_LAYOUTS = ["contiguous", "heads_first", "kv_in_page", "kv_in_row"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu_path", "family"),
    [(path, family) for path in paths.PAGED_GPU_PATHS for family in EVERY_PATH]
    + [(paths.PAGED_GPU_PATHS[0], family) for family in CHOSEN_PATH],
    ids=str,
)
@settings(max_examples=30)
@given(data=st.data())
def test_any_call_on_the_gpu(gpu_path, family, data):
    layouts = data.draw(st.sampled_from([ALIGNED_LAYOUTS, ALIGNED_LAYOUTS, POOL_LAYOUTS]))
    with gpu_path.forced():
        check(data.draw(cases(family, most_rows=1200, most_keys=5000, layouts=layouts)), "cuda")
