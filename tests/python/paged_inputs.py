"""Sequences, pools that hold them amid NaN, and what attention over those must return."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

import oracle
from inputs import LAYOUTS, laid_out
from tilewise import _paged
from tilewise._call import PagedInputs, PagedOptions

FLOAT8 = torch.float8_e4m3fn
POOL_LAYOUTS = [*LAYOUTS, "kv_in_page", "kv_in_row"]
TABLE_LAYOUTS = ["contiguous", "transposed", "spaced"]


@dataclass(frozen=True)
class Sequences:
    """Packed rows. `k` and `v` hold what the pages store, in q's type even if that is FP8."""

    make: object
    q_lengths: list
    k_lengths: list
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    float8: bool = False
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    @classmethod
    def random(cls, make, q_lengths, k_lengths, *, heads=4, kv_heads=2, float8=False, **dims):
        shape = {"batch": None, "heads": heads, "kv_heads": kv_heads, **dims}
        q, k, v = make.qkv(sum(q_lengths), sum(k_lengths), **shape)
        if not float8:
            return cls(make, q_lengths, k_lengths, q, k, v)
        k, v = ((x * 16).to(FLOAT8).to(x.dtype) for x in (k, v))
        scales = (make.normal(2, kv_heads, dtype=torch.float32).abs() + 0.5) / 20
        return cls(make, q_lengths, k_lengths, q, k, v, True, *scales)

    @classmethod
    def probe(cls, make, queries, keys):
        q, k, v = make.probe(queries, keys)
        return cls(make, [queries], [keys], q[0], k[0], v[0])

    def paged(
        self,
        page_size=16,
        *,
        packed=True,
        left=None,
        starts=None,
        layout="contiguous",
        table_layout="contiguous",
        index_dtype=torch.int32,
    ):
        """Pages come in random order. Entries behind a window of `left` keys hold garbage."""
        integers, padding = self.make.integers, starts or [0] * len(self.k_lengths)
        ends = [start + keys for start, keys in zip(padding, self.k_lengths, strict=True)]
        counts = [math.ceil(end / page_size) for end in ends]
        pages = sum(counts) + 2
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(pages))
        # Page order[-1] is never filled.
        garbage = torch.tensor([-1, order[-1], 2**31 - 1])
        table = garbage[torch.arange(max(counts) + 1) % 3].repeat(len(counts), 1)
        slots = []
        for index, own in enumerate(order[:-2].split(counts)):
            rows = torch.arange(padding[index], ends[index])
            slots.append(own[rows // page_size] * page_size + rows % page_size)
            hidden = 0 if left is None else self.k_lengths[index] - self.q_lengths[index] - left
            first = (padding[index] + max(hidden, 0)) // page_size
            table[index, first : len(own)] = own[first:]

        pools = [self._pool(x, pages, page_size, torch.cat(slots)) for x in (self.k, self.v)]
        return PagedInputs(
            self.q if packed else self.q.unflatten(0, (len(ends), self.q_lengths[0])),
            *pools_laid_out(*pools, layout),
            table_laid_out(table.to(self.q.device, index_dtype), table_layout),
            integers(ends, index_dtype),
            key_starts=starts and integers(starts, index_dtype),
            q_offsets=self.make.offsets(self.q_lengths, index_dtype) if packed else None,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
        )

    def _pool(self, rows, pages, page_size, slots):
        pool = rows.new_full((pages * page_size, *rows.shape[1:]), math.nan)
        pool[slots.to(rows.device)] = rows
        return pool.unflatten(0, (pages, page_size)).to(FLOAT8 if self.float8 else rows.dtype)

    def expectation(self, tree_mask=None, batch_invariant=False, **options):
        k, v = (
            x if scale is None else x.double() * scale.double()[:, None]
            for x, scale in ((self.k, self.k_scale), (self.v, self.v_scale))
        )
        if tree_mask is not None:
            options["mask"] = self._dense_mask(tree_mask.flatten(0, -2))
        q_offsets, k_offsets = map(self.make.offsets, (self.q_lengths, self.k_lengths))
        return oracle.Expectation(self.q, k, v, q_offsets=q_offsets, k_offsets=k_offsets, **options)

    def _dense_mask(self, tree_mask):
        mask = tree_mask.new_ones(len(self.q), len(self.k))
        ends = zip(accumulate(self.q_lengths), accumulate(self.k_lengths), strict=True)
        for (q_end, k_end), queries, keys in zip(ends, self.q_lengths, self.k_lengths, strict=True):
            rows, first_key = slice(q_end - queries, q_end), k_end - queries
            begin, end = max(queries - keys, 0), min(queries, tree_mask.shape[-1])
            if begin < end:
                mask[rows, first_key + begin : first_key + end] = tree_mask[rows, begin:end]
        return mask

    def check(self, inputs=None, **options):
        out, lse = attend(inputs or self.paged(), **options)
        self.expectation(**options).check(out, lse)
        return out, lse


def attend(inputs, alibi_slopes=None, sinks=None, tree_mask=None, **options):
    """Returns the output and the LSE, packed whether or not the call is."""
    inputs = inputs._replace(alibi_slopes=alibi_slopes, sinks=sinks, tree_mask=tree_mask)
    out, lse = _paged.attend(inputs, PagedOptions(**options), True)
    if inputs.q_offsets is None:
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    return out, lse


def pools_laid_out(k_pages, v_pages, layout):
    if layout == "kv_in_row":
        both = torch.cat([bits(k_pages), bits(v_pages)], dim=-1).view(k_pages.dtype)
        return both[..., : k_pages.shape[-1]], both[..., k_pages.shape[-1] :]
    if layout == "kv_in_page":
        both = torch.cat([bits(k_pages).flatten(1), bits(v_pages).flatten(1)], dim=1)
        halves = both.view(k_pages.dtype).tensor_split([k_pages[0].numel()], dim=1)
        return halves[0].view(k_pages.shape), halves[1].view(v_pages.shape)
    return laid_out(k_pages, layout), laid_out(v_pages, layout)


def table_laid_out(table, layout):
    if layout == "spaced":
        return torch.stack([torch.full_like(table, -1), table], dim=-1)[..., 1]
    return table.mT.contiguous().mT if layout == "transposed" else table


def bits(tensor):
    """As integers, among which NaN equals itself and for which every operation exists."""
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.element_size()])


def rotated(rows, cos, sin, interleaved):
    """In float64. `cos` and `sin` have one row for each of `rows`, which are (..., heads, dim)."""
    rows, pairs = rows.to(torch.float64, copy=True), cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(rows[..., first], rows[..., second])
    turned *= torch.complex(cos.double(), sin.double())[..., None, :]
    rows[..., first], rows[..., second] = turned.real, turned.imag
    return rows


def every_feature(make, heads=4):
    return {
        "softcap": 5.0,
        "alibi_slopes": make.normal(heads, dtype=torch.float32).abs() / 64,
        "sinks": make.normal(heads, dtype=torch.float32),
    }
