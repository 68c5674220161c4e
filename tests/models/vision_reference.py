"""A chat about images, as transformers prepares and answers it in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

from saltern.contracts.media import Tile
from saltern.formats.json_file import read_json
from tests.tiny_vision import IMAGE_TOKEN

_QUESTION = "Describe the shapes, and say which colour each of them has.<end_of_utterance>\n"
_ANSWER = "Assistant: The image shows a red circle, a blue square and a few lines on a pale ground."


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    tiles: list[Tile]
    logprobs: np.ndarray  # after each token


def example(folder: Path, images: Sequence, **settings) -> Example:
    """`settings` are the image processor's."""
    tile_tokens = read_json(folder / "processor_config.json")["image_seq_len"]
    cutter = Idefics3ImageProcessorPil.from_pretrained(folder, **settings)
    processor = Idefics3Processor(cutter, AutoTokenizer.from_pretrained(folder), tile_tokens)
    text = f"<|im_start|>User:{'<image>' * len(images)}{_QUESTION}{_ANSWER}"
    inputs = processor(text=text, images=[list(images)], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(**inputs).logits[0].double().log_softmax(-1).numpy()
    raw = cutter([list(images)], do_rescale=False, do_normalize=False, return_tensors="np")
    squares = raw["pixel_values"][0].transpose(0, 2, 3, 1).astype(np.uint8)
    tokens = inputs["input_ids"][0].tolist()
    starts = [at for at, token in enumerate(tokens) if token == IMAGE_TOKEN][::tile_tokens]
    pairs = zip(starts, squares, strict=True)
    return Example(tokens, [Tile(start=at, data=data.tobytes()) for at, data in pairs], logprobs)
