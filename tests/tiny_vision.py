"""A small random SmolVLM, with the real one's tokenizer, template and processor."""

import shutil
from pathlib import Path
from typing import Any

from saltern.formats.hub import find_model
from tests.tiny import SIZES, edit_json, randomize

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
IMAGE_TOKEN = 49190
_TEXT = SIZES | {"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": 2048}
_VISION = {
    "image_size": 64,
    "patch_size": 8,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.json", "generation_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)


def make_tiny_vlm(
    folder: Path, family: str = "idefics3", *, seed: int = 0, scale_factor: int = 2, **vision: Any
) -> Path:
    """By default a tile is 64 pixels square and fills 16 positions. An image has up to 2 x 2."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = _VISION | vision
    settings = AutoConfig.for_model(
        family,
        text_config=_TEXT | {"pad_token_id": 2},
        vision_config=dict(vision),
        scale_factor=scale_factor,
        image_token_id=IMAGE_TOKEN,
    )
    model = AutoModelForImageTextToText.from_config(settings, dtype=torch.float32)
    randomize(model, seed)
    with torch.no_grad():  # a patch has more inputs than its kernel's last axis
        model.model.vision_model.embeddings.patch_embedding.weight /= vision["patch_size"] ** 0.5
    model.to(torch.bfloat16).save_pretrained(folder)
    source = find_model(SMOLVLM2 if family == "smolvlm" else SMOLVLM, weights=False)
    for name in _FILES:
        shutil.copyfile(source / name, folder / name)
    edge = vision["image_size"]
    sizes = {"max_image_size": {"longest_edge": edge}, "size": {"longest_edge": 2 * edge}}
    if family == "smolvlm":
        video_size = sizes["max_image_size"]
        sizes["video_sampling"] = {"fps": 1, "max_frames": 64, "video_size": video_size}
    tokens = (edge // vision["patch_size"] // scale_factor) ** 2
    edit_json(folder / "preprocessor_config.json", **sizes)
    edit_json(folder / "processor_config.json", image_seq_len=tokens)
    return folder
