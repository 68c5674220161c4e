"""Runs the recordings of one call of `LLM.transcribe` side by side."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saltern.contracts.errors import InvalidRequest, Overloaded
from saltern.contracts.limits import MAX_AUDIO_S
from saltern.frontends.served import ServedModel
from saltern.frontends.speech.transcription import Transcription
from saltern.frontends.tasks import all_of
from saltern.text.speech.mel import SAMPLE_RATE, Samples
from saltern.text.speech.transcript import Transcript

Audio = str | os.PathLike[str] | bytes | NDArray[np.floating[Any]]

_URL = re.compile(r"data:|https?://", re.IGNORECASE)


async def transcribe_all(
    model: ServedModel, recordings: Sequence[Audio], works: Sequence[Transcription]
) -> list[Transcript]:
    """A file is decoded only when its turn comes. The call waits, however long the queue is."""
    places = asyncio.Semaphore(model.info.max_num_seqs)
    decoding, ended, running = asyncio.Lock(), asyncio.Event(), set[int]()

    async def decoded(index: int) -> Samples:
        """Long recordings can fill the room for decoded audio, and then the next waits for one."""
        read = partial(_samples, model, recordings[index], f"audio[{index}]")
        async with decoding:
            while True:
                ended.clear()
                try:
                    samples = await model.reader.run(read)
                except Overloaded:
                    if not (running or ended.is_set()):
                        raise
                    await ended.wait()
                else:
                    running.add(index)
                    return samples

    async def one(index: int, work: Transcription) -> Transcript:
        work.job = replace(work.job, request=replace(work.job.request, admitted=True))
        async with places:
            transcript = await work.complete(await decoded(index))
        running.remove(index)
        ended.set()
        return transcript

    return await all_of(one(index, work) for index, work in enumerate(works))


def _samples(model: ServedModel, audio: Audio, part: str) -> Samples:
    if isinstance(audio, str) and not _URL.match(audio):
        audio = Path(audio)
    if isinstance(audio, str | bytes | os.PathLike):
        return model.reader.audio(audio, part=part)
    if not isinstance(audio, np.ndarray) or audio.ndim != 1 or audio.dtype.kind != "f":
        rule = f"a path, a file's bytes, or one row of float samples at {SAMPLE_RATE} Hz"
        raise InvalidRequest(f"{part} must be {rule}", param=part)
    if not 0 < len(audio) <= MAX_AUDIO_S * SAMPLE_RATE:
        rule = f"1 to {MAX_AUDIO_S * SAMPLE_RATE} samples, got {len(audio)}"
        raise InvalidRequest(f"{part} must have {rule}", param=part)
    if not max(audio.max(), -audio.min()) <= np.finfo(np.float32).max:
        raise InvalidRequest(f"{part} must have only finite samples", param=part)
    return audio.astype(np.float32, copy=False)
