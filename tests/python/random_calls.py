"""Hypothesis strategies for calls: shapes, layouts and options."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

import paths
from inputs import LAYOUTS, laid_out

# Hypothesis also draws the literals of whichever project modules are loaded, so the seeded cases
# would depend on the tests that ran before. It has no setting for this.
providers.is_local_module_file = lambda path: False

FEATURES = ("softcap", "alibi_slopes", "bias", "mask", "sinks")


@dataclass(frozen=True)
class Family:
    """The choices that select a GPU kernel."""

    dtype: torch.dtype
    dim: int
    value_dim: int
    features: tuple = ()

    def __str__(self):
        return "-".join([paths.name_of(self.dtype), f"{self.dim}x{self.value_dim}", *self.features])


@dataclass(frozen=True)
class Case:
    family: Family
    packed: bool
    q_lengths: list
    k_lengths: list
    key_lengths: list | None
    kv_heads: int
    group: int
    layouts: tuple
    index_dtype: torch.dtype
    extra_dtype: torch.dtype  # of the bias, slopes and sinks
    broadcast: tuple  # which of the bias's and mask's axes have size 1
    slopes_by_sequence: bool
    options: dict
    seed: int


lengths = st.one_of(
    st.integers(1, 300), st.sampled_from([0, 1, 2, 63, 64, 65, 127, 128, 129, 192, 256, 257])
)
window_sides = st.one_of(st.none(), st.integers(0, 8), st.integers(0, 300), st.just(2**40))
dims = st.one_of(st.integers(1, 256), st.sampled_from([16, 32, 64, 80, 128, 256]))


@st.composite
def families(draw):
    dim = draw(dims)
    features = tuple(name for name in FEATURES if draw(st.booleans()))
    return Family(draw(st.sampled_from(paths.CPU_DTYPES)), dim, draw(st.just(dim) | dims), features)


@st.composite
def cases(draw, family, extra_dtypes):
    packed, sequences = draw(st.booleans()), draw(st.integers(1, 3))
    q_lengths, k_lengths = (
        [draw(lengths) for _ in range(sequences)] if packed else [draw(lengths)] * sequences
        for _ in range(2)
    )
    options = {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(window_sides, window_sides)),
        "scale": draw(st.sampled_from([None, None, 0.02, 0.5])),
    }
    if "softcap" in family.features:
        options["softcap"] = draw(st.sampled_from([0.5, 5.0, 50.0]))
    return Case(
        family=family,
        packed=packed,
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        key_lengths=draw(st.none() | st.tuples(*(st.integers(0, n) for n in k_lengths)).map(list)),
        kv_heads=draw(st.integers(1, 2)),
        group=draw(st.sampled_from([1, 2, 3, 4])),
        layouts=draw(
            st.sampled_from([("contiguous",) * 3, ("heads_first", "padded", "heads_first")])
            | st.tuples(*[st.sampled_from(LAYOUTS)] * 3)
        ),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        extra_dtype=draw(st.sampled_from(extra_dtypes)),
        broadcast=draw(st.tuples(*[st.sampled_from([False, False, True])] * 4)),
        slopes_by_sequence=draw(st.booleans()),
        options=options,
        seed=draw(st.integers(0, 2**16)),
    )


def build(case, make):
    family, sequences, heads = case.family, len(case.q_lengths), case.kv_heads * case.group
    options = dict(case.options)
    if case.packed:
        batch, queries, keys = None, sum(case.q_lengths), sum(case.k_lengths)
        options["q_offsets"] = make.offsets(case.q_lengths, case.index_dtype)
        options["k_offsets"] = make.offsets(case.k_lengths, case.index_dtype)
    else:
        batch, queries, keys = sequences, case.q_lengths[0], case.k_lengths[0]
    if case.key_lengths is not None:
        options["key_lengths"] = make.integers(case.key_lengths, case.index_dtype)

    sizes = zip((batch, heads, queries, keys), case.broadcast, strict=True)
    score_shape = [1 if is_broadcast else size for size, is_broadcast in sizes if size is not None]
    if "bias" in family.features:
        bias = make.normal(*score_shape, dtype=case.extra_dtype)
        bias.masked_fill_(make.coin(*score_shape, probability=0.1), -math.inf)
        options["bias"] = laid_out(bias, case.layouts[1])
    if "mask" in family.features:
        mask = make.coin(*score_shape)
        options["mask"] = mask.mT.contiguous().mT if case.layouts[2] == "reversed_axes" else mask
    if "alibi_slopes" in family.features:
        shape = (sequences, heads) if case.slopes_by_sequence else (heads,)
        options["alibi_slopes"] = make.normal(*shape, dtype=case.extra_dtype).abs() / 8
    if "sinks" in family.features:
        options["sinks"] = make.normal(heads, dtype=case.extra_dtype) * 2

    shape = {"heads": heads, "kv_heads": case.kv_heads, "value_dim": family.value_dim}
    tensors = make.qkv(queries, keys, batch=batch, dim=family.dim, **shape)
    return list(map(laid_out, tensors, case.layouts)), options
