"""Time the first token for an image, against transformers, and for a second question about it."""

import argparse
import base64
import io
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.peers.transformers_peer import DTYPES
from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.process import Server, running
from benchmarks.shared.tables import print_header, print_row
from saltern.formats.hub import find_model
from saltern.formats.json_file import read_json
from saltern.launch.commands.bench.timing import BenchError

_QUESTIONS = ("Describe this image.", "Which colour takes up most of it, and where is that?")
_SIZE = (1024, 768)
_DETAILS = {"split": "auto", "whole": "low"}
_COLUMNS = (
    "Image",
    "Prompt tokens",
    "transformers",
    "saltern",
    "Speed-up",
    "Second question",
    "Sooner by",
)


@dataclass(frozen=True, slots=True, order=True)
class Timing:
    wall_s: float
    prompt_tokens: int


def _photo(seed: int) -> bytes:
    """A JPEG of soft patches of colour, with some grain."""
    generator = np.random.default_rng(seed)
    patches = Image.fromarray(generator.integers(0, 240, (6, 8, 3), np.uint8))
    pixels = np.asarray(patches.resize(_SIZE, Image.Resampling.BILINEAR))
    file = io.BytesIO()
    Image.fromarray(pixels + generator.integers(0, 16, pixels.shape, np.uint8)).save(file, "JPEG")
    return file.getvalue()


def _messages(image: dict[str, Any], question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def _ask(server: Server, photo: bytes, layout: str, question: str) -> Timing:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    image = {"type": "image_url", "image_url": {"url": url, "detail": _DETAILS[layout]}}
    body = {"messages": _messages(image, question), "max_tokens": 1, "temperature": 0}
    started = time.perf_counter()
    usage = server.ask("/v1/chat/completions", body)["usage"]
    return Timing(time.perf_counter() - started, usage["prompt_tokens"])


def _transformers(folder: Path, dtype: str, threads: int) -> Callable[[bytes, str], Timing]:
    """The clock covers only `generate`: not the decoding, the resizing or the tokenizer."""
    import torch
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    processor = transformers.Idefics3Processor(  # AutoProcessor would need torchvision
        Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        read_json(folder / "processor_config.json")["image_seq_len"],
        read_json(folder / "chat_template.json")["chat_template"],
    )
    messages = _messages({"type": "image"}, _QUESTIONS[0])
    text = processor.apply_chat_template(messages, add_generation_prompt=True)

    def ask(photo: bytes, layout: str) -> Timing:
        images, split = [[Image.open(io.BytesIO(photo))]], layout == "split"
        inputs = processor(text=text, images=images, do_image_splitting=split, return_tensors="pt")
        started = time.perf_counter()
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return Timing(time.perf_counter() - started, inputs["input_ids"].numel())

    return ask


def measure(arguments: argparse.Namespace) -> None:
    peer = _transformers(find_model(arguments.model), arguments.dtype, arguments.threads)
    options = ("--threads", str(arguments.threads), "--quantization", arguments.quantization)
    photos = map(_photo, range(1 + arguments.runs * len(arguments.layouts)))
    with running([sys.executable, "-m", "saltern", "serve", arguments.model, *options]) as server:
        _ask(server, photo := next(photos), "whole", _QUESTIONS[0])  # to warm both up
        peer(photo, "whole")
        print_header(*_COLUMNS)
        for layout in arguments.layouts:
            runs = []
            for _ in range(arguments.runs):
                photo = next(photos)
                ours = [_ask(server, photo, layout, question) for question in _QUESTIONS]
                runs.append((*ours, peer(photo, layout)))
            first, second, theirs = map(min, zip(*runs, strict=True))
            if first.prompt_tokens != theirs.prompt_tokens:
                raise BenchError(f"The prompts differ: {first} here, {theirs} in transformers.")
            print_row(
                *(layout, first.prompt_tokens, f"{theirs.wall_s:.2f} s"),
                *(f"{first.wall_s:.2f} s", f"{theirs.wall_s / first.wall_s:.2f}x"),
                *(f"{second.wall_s:.3f} s", f"{first.wall_s / second.wall_s:.0f}x"),
            )


def main() -> None:
    parser = model_parser(
        "images", __doc__, model="HuggingFaceTB/SmolVLM-256M-Instruct", threads=True
    )
    parser.add_argument("--runs", type=count, default=2, help=f"the best counts; {DEFAULT}")
    parser.add_argument("--layouts", nargs="+", choices=_DETAILS, default=[*_DETAILS], help=DEFAULT)
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help=f"the peer's; {DEFAULT}")
    parser.add_argument("--quantization", choices=("none", "int8", "int4"), default="none")
    measure(parser.parse_args())


if __name__ == "__main__":
    exit_with(main)
