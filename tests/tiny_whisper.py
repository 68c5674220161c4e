"""A small random Whisper, with the real tokenizer, feature settings and generation config."""

import shutil
from pathlib import Path
from typing import Any

from saltern.formats.hub import find_model
from tests.tiny import randomize

WHISPER = "openai/whisper-tiny"
WHISPER_VOCAB_SIZE = 51865
_SIZES = {
    "vocab_size": WHISPER_VOCAB_SIZE,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 96,
    "decoder_start_token_id": 50258,
    "bos_token_id": 50257,
    "eos_token_id": 50257,
    "pad_token_id": 50257,
}
_NO_TOKENIZER = dict.fromkeys([key for key in _SIZES if key.endswith("_token_id")], 1)
_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("preprocessor_config.json", "generation_config.json"),
)


def make_tiny_whisper(
    folder: Path, *, dtype: str = "float32", seed: int = 0, **config: Any
) -> Path:
    """Save a seeded model. With a smaller vocabulary it gets only its config and weights."""
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    whole = config.get("vocab_size", WHISPER_VOCAB_SIZE) >= WHISPER_VOCAB_SIZE
    ids = {} if whole else _NO_TOKENIZER | {"begin_suppress_tokens": None}
    model = WhisperForConditionalGeneration(WhisperConfig(**_SIZES | ids | config))
    randomize(model, seed)
    with torch.no_grad():  # a filter's inputs are its channels too, and not only its taps
        for stem in (model.model.encoder.conv1, model.model.encoder.conv2):
            stem.weight /= stem.in_channels**0.5
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    for name in _FILES if whole else ():
        shutil.copyfile(find_model(WHISPER, weights=False) / name, folder / name)
    return folder
