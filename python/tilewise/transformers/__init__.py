"""Importing this module makes `attn_implementation="tilewise"` work in Transformers.

"tilewise_unpadded" also skips the queries of padding, for models that never read their results.
"""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.transformers import _attention, _mask

__all__: list[str] = []

AttentionInterface.register("tilewise", _attention.attention_forward)
AttentionInterface.register("tilewise_unpadded", _attention.attention_forward)
# Without a mask function of the same name, Transformers drops the padding.
AttentionMaskInterface.register("tilewise", _mask.create_mask)
AttentionMaskInterface.register(
    "tilewise_unpadded", partial(_mask.create_mask, only_real_queries=True)
)
