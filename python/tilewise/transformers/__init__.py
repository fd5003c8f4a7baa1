"""Importing this module makes `attn_implementation="tilewise"` work in Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.transformers import _attention, _mask

__all__: list[str] = []

AttentionInterface.register("tilewise", _attention.attention_forward)
# Without a mask function of the same name, Transformers drops the padding.
AttentionMaskInterface.register("tilewise", _mask.create_mask)
