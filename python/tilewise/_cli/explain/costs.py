"""What a call must cost whatever computes it, what standard attention moves, and a card's rates."""

from dataclasses import dataclass

from ..bench.case import ELEMENT_BYTES
from ..kernel_calls import Call

_ELEMENT_BYTES = ELEMENT_BYTES | {"float8_e4m3fn": 1}
# From NVIDIA's data sheets: dense 16-bit TFLOP/s with FP32 sums, and GB/s.
_TYPICAL_CARDS = {
    80: ("A100 80GB SXM", 312, 2039),
    86: ("A10", 125, 600),
    89: ("L40S", 362, 864),
    90: ("H100 SXM", 989, 3350),
    100: ("B200", 2250, 8000),
    120: ("RTX 5090", 210, 1792),
}


@dataclass(frozen=True)
class Shape:
    batch: int
    #: Of queries and of keys.
    lengths: tuple[int, int]
    heads: tuple[int, int]
    call: Call

    def flops_per_pair(self, pass_name: str) -> int:
        dim, value_dim = self.call.dims
        return 2 * (dim + value_dim if pass_name == "forward" else 3 * dim + 2 * value_dim)

    def standard_bytes(self, pass_name: str) -> int:
        """The least, with one kernel for each product and one for the softmax."""
        (queries, keys), (heads, kv_heads) = self.lengths, self.heads
        features, element = self.call.features, _ELEMENT_BYTES[self.call.dtype]
        score_element = max(element, 2)
        scores = self.batch * heads * queries * keys * score_element
        dim, value_dim = self.call.dims
        query_bytes = dim * element + value_dim * score_element  # with its output
        key_bytes = (dim + value_dim) * (1 if "float8" in features else element)
        tensors = self.batch * (heads * queries * query_bytes + kv_heads * keys * key_bytes)
        if pass_name == "backward":  # reads P twice, writes and reads dP, writes dS, reads it twice
            return 7 * scores + 2 * tensors
        operands = (
            queries * keys * (heads * score_element * ("bias" in features) + ("mask" in features))
        )
        return 4 * scores + tensors + operands  # writes and reads S and P


@dataclass(frozen=True)
class Ceilings:
    source: str
    flops: float
    bytes: float


def ceilings_of(
    architecture: int, call: Call, tflops: float | None, bandwidth: float | None
) -> Ceilings | None:
    """Rates a second. None for a card that is not known, unless both are given."""
    if tflops and bandwidth:
        return Ceilings("as given", tflops * 1e12, bandwidth * 1e9)
    if architecture not in _TYPICAL_CARDS:
        return None
    card, half_tflops, usual_bandwidth = _TYPICAL_CARDS[architecture]
    usual_tflops: float = half_tflops
    if call.dtype == "float8_e4m3fn" or "quantize" in call.features:
        usual_tflops *= 2
    elif call.dtype == "float32":  # TF32 has half the rate, and three of its products make FP32's
        usual_tflops /= 2 if "tf32" in call.features else 6
    source = f"{'partly ' if tflops or bandwidth else ''}from the {card}'s data sheet"
    return Ceilings(source, (tflops or usual_tflops) * 1e12, (bandwidth or usual_bandwidth) * 1e9)
