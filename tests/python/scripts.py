"""Runs the repository's scripts in this process, on models small enough for a test."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

REPOSITORY = Path(__file__).resolve().parents[2]
_WORDS = ["?", "the", "a", "is", "of", "to"]


def load_script(path):
    return runpy.run_path(str(REPOSITORY / path))


def run_script(path, *arguments):
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]):
        return load_script(path)["main"]()


def save_tiny_model(folder, kind):
    """A causal language model of three layers and 200 positions, with its tokenizer."""
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: index for index, word in enumerate(_WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=200,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
