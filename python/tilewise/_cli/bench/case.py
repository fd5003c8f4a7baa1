"""One attention problem, described without tensors."""

from dataclasses import dataclass

ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class Case:
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    dtype: str
    causal: bool = False
    #: With `causal`, how many earlier keys a query sees.
    window: int | None = None
    #: A bias of shape (1, heads, queries, keys).
    bias: bool = False
    #: One query a sequence, over a cache of `length` keys.
    decode: bool = False
    #: Each sequence's own length, at most `length`: packed, or in `decode` the cache's used part.
    lengths: tuple[int, ...] | None = None
    #: The cache is also held in pages of this many tokens, in random order.
    page_size: int | None = None
    #: In `decode`, how many first keys and values all sequences have in common.
    shared: int = 0
    #: In paged `decode`, V is not stored: it is this many first columns of K.
    latent: int = 0
    #: Contenders compute in FP8. The error is still against the inputs in `dtype`.
    fp8: bool = False
    #: One input entry in a thousand gets ten times a normal added.
    outliers: bool = False
    dropout: float = 0.0
    #: The backward pass is measured, for dQ, dK and dV.
    backward: bool = False
    #: The gradients must have the same bits on every run.
    deterministic: bool = False

    @property
    def packed(self) -> bool:
        return self.lengths is not None and not self.decode

    @property
    def paged(self) -> bool:
        return self.page_size is not None

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def queries(self) -> int:
        return 1 if self.decode else self.length

    @property
    def key_counts(self) -> tuple[int, ...]:
        return self.lengths or (self.length,) * self.batch

    @property
    def label(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = f"{min(self.lengths)}-{self.length}" if self.lengths else self.length
        traits = {
            "causal": self.causal and self.window is None,
            f"window {self.window}": self.window is not None,
            "packed": self.packed,
            "bias": self.bias,
            "decode": self.decode,
            f"pages {self.page_size}": self.paged,
            f"shared {self.shared}": self.shared > 0,
            f"latent {self.latent}": self.latent > 0,
            "FP8": self.fp8,
            "outliers": self.outliers,
            f"dropout {self.dropout}": self.dropout > 0,
            "deterministic": self.deterministic,
            "backward": self.backward,
        }
        shape = f"B{self.batch} N{length} H{heads} d{self.dim}"
        return " ".join([shape, *(name for name, present in traits.items() if present)])

    @property
    def flops(self) -> float:
        """Useful work only. By convention the diagonal counts half, so causal is half of full."""
        over_dim, over_value_dim = (3, 2) if self.backward else (1, 1)
        columns = over_dim * self.dim + over_value_dim * self.value_dim
        pairs = sum(map(self._visible_pairs, self.key_counts))
        return 2.0 * self.heads * columns * pairs

    def _visible_pairs(self, keys: int) -> float:
        if self.decode:
            return keys
        if not self.causal:
            return keys**2
        beyond_window = 0 if self.window is None else max(keys - self.window, 0)
        return (keys**2 - beyond_window**2) / 2

    @property
    def kv_bytes(self) -> int:
        """The distinct bytes of K and V that a call must read."""
        return (sum(self.key_counts) - (self.batch - 1) * self.shared) * self._bytes_a_key

    @property
    def _bytes_a_key(self) -> int:
        return (1 if self.latent else 2) * self.kv_heads * self.dim * ELEMENT_BYTES[self.dtype]

    def _query_bytes(self, columns: int) -> int:
        rows = sum(self.key_counts) if self.packed else self.batch * self.queries
        return rows * self.heads * columns * ELEMENT_BYTES[self.dtype]

    @property
    def output_bytes(self) -> int:
        return self._query_bytes(self.value_dim)

    @property
    def score_bytes(self) -> int:
        return self.batch * self.heads * self.queries * self.length * ELEMENT_BYTES[self.dtype]

    @property
    def qkv_bytes(self) -> int:
        keys = sum(self.key_counts) if self.packed else self.batch * self.length
        return self._query_bytes(self.dim) + keys * self._bytes_a_key

    @property
    def input_bytes(self) -> int:
        bias = self.score_bytes // self.batch if self.bias else 0
        pages = self.kv_bytes if self.paged else 0
        return self.qkv_bytes + bias + pages + (self.output_bytes if self.backward else 0)

    @property
    def result_bytes(self) -> int:
        return self.output_bytes + (self.qkv_bytes if self.backward else 0)

    @property
    def rate_unit(self) -> str:
        return "GB/s" if self.decode else "TFLOP/s"

    def rate(self, seconds: float) -> float:
        return (self.kv_bytes / 1e9 if self.decode else self.flops / 1e12) / seconds
