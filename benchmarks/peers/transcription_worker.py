"""Transcribes with one peer, in the peers' environment. It imports nothing of saltern.

Each line of input lists WAV files, and the answer is a line with the time taken and their texts.
"""

import json
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

Transcribe = Callable[[list[Any]], list[str]]
_RATE = 16_000


def with_transformers(folder: str, precision: str, threads: int) -> Transcribe:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

    logging.set_verbosity_error()
    torch.set_num_threads(threads)
    dtype = getattr(torch, precision)
    processor: Any = WhisperProcessor.from_pretrained(folder)
    model: Any = WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype)

    def transcribe(clips: list[Any]) -> list[str]:
        mels = processor(clips, sampling_rate=_RATE, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = model.generate(mels.to(dtype), language="en", task="transcribe")
        return list(processor.batch_decode(tokens, skip_special_tokens=True))

    return transcribe


def with_faster_whisper(folder: str, precision: str, threads: int) -> Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as converted:
        beside = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(folder, copy_files=beside).convert(converted, force=True)
        model = WhisperModel(converted, device="cpu", compute_type=precision, cpu_threads=threads)
    batched = BatchedInferencePipeline(model)
    greedy = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}

    def transcribe(clips: list[Any]) -> list[str]:
        """Its batches are of one recording's parts, so the clips are joined and named as those."""
        if len(clips) == 1:
            return ["".join(segment.text for segment in model.transcribe(clips[0], **greedy)[0])]
        ends_s = np.cumsum([0, *map(len, clips)]) / _RATE
        parts = [{"start": a, "end": b} for a, b in pairwise(ends_s)]
        segments, _ = batched.transcribe(
            np.concatenate(clips), clip_timestamps=parts, batch_size=len(clips), **greedy
        )
        return [segment.text for segment in segments]

    return transcribe


def _read(path: str) -> Any:
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def main(peer: str, folder: str, precision: str, threads: int) -> None:
    load = {"transformers": with_transformers, "faster-whisper": with_faster_whisper}[peer]
    transcribe = load(folder, precision, threads)
    for line in sys.stdin:
        started_s = time.perf_counter()
        texts = transcribe([_read(path) for path in json.loads(line)])
        print(json.dumps([time.perf_counter() - started_s, texts]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
