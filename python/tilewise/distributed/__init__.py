"""Exact attention over a sequence that is spread across the ranks of a process group."""

from tilewise.distributed._attention import ring_attention
from tilewise.distributed._sharding import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
