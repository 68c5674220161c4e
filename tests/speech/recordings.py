"""Sound for the tests of speech, and the ways to send it."""

import re

import numpy as np

from tests.media import samples

NAME = "whisper"
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
RATE = 16000


def noise(seconds, seed=0, level=0.1):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def wav(sound):
    """Floats, so the server hears the very samples."""
    return samples.sound(sound, codec="pcm_f32le")


def upload(server, file, path=TRANSCRIPTIONS, headers=None, **fields):
    return server.http.post(path, files={"file": file}, data=fields, headers=headers)


def words(text):
    return re.findall(r"\w+", text.lower())
