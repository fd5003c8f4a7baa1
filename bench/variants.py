"""Times users' variants and block-sparse attention, beside compiled FlexAttention.

    python bench/variants.py --sections variants --variants alibi softcap

Calls are eager and queued back to back, and take turns for five rounds; the median counts.
Compiling and building masks are not timed. A CPU takes small sizes, and FlexAttention has no
backward there.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import tilewise
from tilewise._cli.bench import timing, units

BLOCK = 128
SOFTCAP = 30.0
SUBJECT, PEER = "tilewise", "flex"
PASSES = {"forward": 4, "backward": 10}  # operations for each score and component of a head

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Times = dict[str, dict[str, float]]  # by pass, and then by contender


class Setting(NamedTuple):
    heads: int
    length: int
    device: torch.device
    dtype: torch.dtype
    #: Turns initial values into a tensor that is trained.
    learn: Callable[[Tensor], Tensor]

    def normal(self, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(1)
        return torch.randn(shape, generator=generator, device=self.device)


class Variant(NamedTuple):
    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Callable[..., Tensor] | None = None


def causal(setting: Setting) -> Variant:
    return Variant(mask_mod=lambda b, h, q, k: q >= k)


def sliding_window(setting: Setting) -> Variant:
    window = setting.length // 8
    return Variant(mask_mod=lambda b, h, q, k: (q >= k) & (q - k <= window))


def prefix_lm(setting: Setting) -> Variant:
    prefix = setting.length // 4
    return Variant(mask_mod=lambda b, h, q, k: (k < prefix) | (q >= k))


def documents(setting: Setting) -> Variant:
    ends = torch.tensor([0.07, 0.3, 0.41, 0.8], device=setting.device) * setting.length
    owner = torch.bucketize(torch.arange(setting.length, device=setting.device), ends).int()
    return Variant(mask_mod=lambda b, h, q, k: (owner[q] == owner[k]) & (q >= k))


def neighbourhood(setting: Setting) -> Variant:
    width = 2 ** (setting.length.bit_length() // 2)
    reach = max(width // 16, 2)

    def is_near(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        rows, columns = q // width - k // width, q % width - k % width
        return (rows.abs() <= reach) & (columns.abs() <= reach)

    return Variant(mask_mod=is_near)


def softcap(setting: Setting) -> Variant:
    return Variant(lambda score, b, h, q, k: SOFTCAP * torch.tanh(score / SOFTCAP))


def alibi(setting: Setting) -> Variant:
    heads = torch.arange(1, setting.heads + 1, device=setting.device)
    slopes = setting.learn(torch.exp2(-8 * heads / setting.heads))
    return Variant(lambda score, b, h, q, k: score - slopes[h] * (q - k), causal(setting).mask_mod)


def relative_table(setting: Setting) -> Variant:
    last = setting.length - 1
    table = setting.learn(setting.normal(setting.heads, 2 * last + 1))
    return Variant(lambda score, b, h, q, k: score + table[h, k - q + last])


def t5_buckets(setting: Setting) -> Variant:
    # At T5's own 128, some distances lie exactly between two buckets, and rounding picks one.
    exact, each_way, farthest = 8, 16, 127
    table = setting.learn(setting.normal(2 * each_way, setting.heads))
    buckets_per_log = (each_way - exact) / math.log(farthest / exact)

    def add_bias(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        distance = (k - q).abs()
        far = exact + (torch.log(distance.clamp(min=exact) / exact) * buckets_per_log).int()
        bucket = torch.where(distance < exact, distance, far.clamp(max=each_way - 1))
        return score + table[torch.where(k > q, bucket + each_way, bucket), h]

    return Variant(add_bias)


def dense_bias(setting: Setting) -> Variant:
    values = setting.normal(setting.heads, setting.length, setting.length)
    bias = setting.learn(values.to(setting.dtype))
    return Variant(lambda score, b, h, q, k: score + bias[h, q, k])


VARIANTS = {
    build.__name__: build
    for build in (
        *(causal, sliding_window, prefix_lm, documents, neighbourhood),
        *(softcap, alibi, relative_table, t5_buckets, dense_bias),
    )
}
BUILT_IN = {"causal": {"causal": True}, "softcap": {"softcap": SOFTCAP}}


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    dim: int

    def __str__(self) -> str:
        return "B{} H{} N{} d{}".format(*self)


def built_in(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    rows = (x.transpose(1, 2) for x in (q, k, v))
    return tilewise.attention(*rows, **options).transpose(1, 2)


def as_block_mask(blocks: Tensor) -> BlockMask:
    """Lists every block as full, which is FlexAttention's fastest form."""
    counts = blocks.sum(-1, dtype=torch.int32)
    indices = blocks.int().argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), indices.clone(), counts, indices)


def round_seconds(call: Callable[[], object], device: torch.device) -> float:
    time.sleep(timing.REST_SECONDS)
    if device.type == "cpu":
        return timing.EagerTimer([call]).round()
    repeats = math.ceil(timing.ROUND_SECONDS / timing.gpu_seconds(call))
    call()  # While it runs, the host gets ahead of the device.
    return timing.gpu_seconds(call, repeats)


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.device = arguments, torch.device(arguments.device)
        on_gpu = self.device.type == "cuda"
        self.dtype = torch.bfloat16 if on_gpu else torch.float32
        shape = Shape(2, 16, 8192, 128) if on_gpu else Shape(1, 2, 1024, 64)
        self.shape = shape._replace(length=arguments.length or shape.length)

    def variants(self) -> None:
        for name in self.arguments.variants:
            options, learned = self.options_of(name)
            contenders = {SUBJECT: partial(tilewise.flex_attention, **options)}
            report(name, self.measure(contenders | self.peer(options), self.shape, learned))

    def built_in(self) -> None:
        for name, keywords in BUILT_IN.items():
            contenders = {
                SUBJECT: partial(tilewise.flex_attention, **self.options_of(name)[0]),
                "built-in": partial(built_in, **keywords),
            }
            report(name, self.measure(contenders, self.shape))

    def sparse(self) -> None:
        blocks = self.random_blocks(self.shape, 4)
        contenders = {SUBJECT: partial(built_in, block_mask=blocks)}
        contenders |= self.peer({"block_mask": as_block_mask(blocks)})
        times = self.measure(contenders, self.shape)
        report("1/4 of the blocks", times, partial(rate, self.shape, 4))

    def densities(self) -> None:
        shape = self.shape._replace(batch=1, length=2 * self.shape.length)
        for share in (2, 4, 8):
            sparse = partial(built_in, block_mask=self.random_blocks(shape, share))
            times = self.measure({SUBJECT: sparse, "dense": built_in}, shape, compares=False)
            for by_contender in times.values():
                by_contender["dense"] /= share  # what this much work takes at the dense rate
            report(f"1/{share} at N{shape.length}", times, partial(rate, shape, share))

    def long(self) -> None:
        shape = self.shape._replace(batch=1, length=8 * self.shape.length)
        sparse = partial(built_in, block_mask=self.random_blocks(shape, 8))
        times = self.measure({SUBJECT: sparse}, shape)
        report(f"1/8 at N{shape.length}", times, partial(rate, shape, 8))

    def options_of(self, name: str) -> tuple[dict[str, object], list[Tensor]]:
        """A variant's arguments for flex_attention, and the tensors that it trains."""
        learned = []

        def learn(values: Tensor) -> Tensor:
            if not self.arguments.frozen:
                learned.append(values.requires_grad_())
            return values

        _, heads, length, _ = self.shape
        score_mod, mask_mod = VARIANTS[name](Setting(heads, length, self.device, self.dtype, learn))
        mask = mask_mod and create_block_mask(mask_mod, None, None, length, length, self.device)
        return {"score_mod": score_mod, "block_mask": mask}, learned

    def peer(self, options: dict[str, object]) -> dict[str, Attend]:
        if self.arguments.no_flex:
            return {}
        torch.compiler.reset()  # or it stops compiling after eight variants
        return {
            PEER: partial(torch.compile(flex_attention, dynamic=False, fullgraph=True), **options)
        }

    def random_blocks(self, shape: Shape, share: int) -> Tensor:
        side = shape.length // BLOCK
        order = torch.randperm(side**2, generator=torch.Generator().manual_seed(0))
        return (order < side**2 // share).view(1, 1, side, side).to(self.device)

    def measure(
        self,
        contenders: dict[str, Attend],
        shape: Shape,
        learned: list[Tensor] | None = None,
        compares: bool = True,
    ) -> Times:
        *qkv, d_out = (torch.randn(shape, device=self.device, dtype=self.dtype) for _ in range(4))
        times = {}
        for pass_name in self.arguments.passes:
            calls, results = {}, {}
            for name, attend in contenders.items():
                if (name, pass_name, self.device.type) == (PEER, "backward", "cpu"):
                    continue
                try:
                    calls[name] = timed_call(pass_name, attend, qkv, learned or [], d_out)
                    results[name] = calls[name]()
                except Exception as error:
                    if name != PEER:
                        raise
                    calls.pop(name, None)
                    print(f"{name} failed in {pass_name}: {str(error)[:200]}", flush=True)
            if compares:
                warn_of_differences(results)
            del results
            rounds = [
                {name: round_seconds(call, self.device) for name, call in calls.items()}
                for _ in range(timing.ROUNDS)
            ]
            times[pass_name] = {name: statistics.median(x[name] for x in rounds) for name in calls}
        return times


def timed_call(
    pass_name: str, attend: Attend, qkv: list[Tensor], learned: list[Tensor], d_out: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    if pass_name == "forward":
        return torch.no_grad()(lambda: (attend(*qkv),))
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves)
    return partial(torch.autograd.grad, out, leaves + learned, d_out, retain_graph=True)


def warn_of_differences(results: dict[str, tuple[Tensor, ...]]) -> None:
    """A wrong answer must not pass for a fast one."""
    for name, theirs in results.items():
        for place, (own, other) in enumerate(zip(results[SUBJECT], theirs, strict=True)):
            difference = ((own - other).norm() / other.norm()).item()
            if not difference < 0.05:
                print(f"WRONG: result {place} differs from {name}'s by {difference:.1e}")


def rate(shape: Shape, share: int, pass_name: str, seconds: float) -> str:
    scores = shape.batch * shape.heads * shape.length**2 / share
    return f"{units.figure(PASSES[pass_name] * scores * shape.dim / seconds / 1e12)} TFLOP/s"


def report(
    label: str,
    times: Times,
    describe: Callable[[str, float], str] = lambda _, seconds: units.duration(seconds),
) -> None:
    for pass_name, by_contender in times.items():
        cells = [
            f"{name} {describe(pass_name, seconds):>12}"
            + ("" if name == SUBJECT else f"  speed-up {seconds / by_contender[SUBJECT]:.2f}")
            for name, seconds in by_contender.items()
        ]
        print(f"{label:<18} {pass_name:<9}", *cells, sep="  ", flush=True)


SECTIONS = {
    "variants": Bench.variants,
    "built-in": Bench.built_in,
    "sparse": Bench.sparse,
    "densities": Bench.densities,
    "long": Bench.long,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, names in (("--sections", SECTIONS), ("--variants", VARIANTS), ("--passes", PASSES)):
        parser.add_argument(option, nargs="+", choices=names, default=list(names))
    parser.add_argument("--no-flex", action="store_true", help="leave FlexAttention out")
    parser.add_argument("--frozen", action="store_true", help="captured tensors get no gradient")
    parser.add_argument("--length", type=int, help="densities takes twice it, and long eight times")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.length is not None and (arguments.length <= 0 or arguments.length % (2 * BLOCK)):
        parser.error(f"--length is {arguments.length}; expected a positive multiple of {2 * BLOCK}")

    bench = Bench(arguments)
    print(f"{bench.shape}, {bench.dtype}, on {bench.device}")
    # A compiled backward would otherwise overwrite its saved tensors, and could run only once.
    with torch._functorch.config.patch(donated_buffer=False):
        for section in arguments.sections:
            print(f"\n{section}", flush=True)
            SECTIONS[section](bench)


if __name__ == "__main__":
    main()
