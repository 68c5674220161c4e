"""The real whisper-tiny, on generated speech, through OpenAI's client."""

import difflib
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from saltern import LLM
from tests.http.serving import serve
from tests.media import samples
from tests.speech.recordings import NAME, RATE, noise, silence, wav, words

STORY = [
    "My brother works in a large office near the station.",
    "Please remember to buy some milk and bread on your way home.",
    "The children were playing in the garden all afternoon.",
    "We will meet again next week to talk about the new project.",
    "She opened the window and looked at the mountains.",
    "This is the best book that I have read in many years.",
    "The train to London leaves at seven in the morning.",
    "Everybody was happy when the summer holidays began.",
    "The doctor told me to drink more water every day.",
    "Thank you very much for listening to this story.",
]
ENGLISH = " ".join(STORY[2:4])
GERMAN = "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in den Park."


@pytest.fixture(scope="module")
def client(whisper_folder):
    options = {"served_model_name": NAME, "kv_cache_size": "256MiB", "threads": 1}
    with LLM(whisper_folder, **options) as llm, serve(llm.served) as server:
        yield server.openai.audio


def transcribe(client, sound, **fields):
    return client.transcriptions.create(model=NAME, file=("a.bin", wav(sound)), **fields)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on translations
@pytest.mark.usefixtures("one_torch_thread")
def test_the_text_is_that_of_transformers(client, whisper_folder):
    processor = WhisperProcessor.from_pretrained(whisper_folder)
    model = WhisperForConditionalGeneration.from_pretrained(whisper_folder)
    sound = samples.speech(GERMAN, "de")
    features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.no_grad():
        heard = model.get_encoder()(features)

    def generate(**settings):
        return model.generate(encoder_outputs=heard, **settings)[0].tolist()

    def text(**settings):
        return processor.decode(generate(**settings), skip_special_tokens=True).strip()

    reply = transcribe(client, sound)
    assert (reply.text, reply.languages[0].code) == (text(), "de")
    assert reply.text.startswith("Guten Morgen")
    prompt = "Wie ist das Wetter?"
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt")
    prompted = transcribe(client, sound, language="de", prompt=prompt).text
    assert prompted == text(language="de", prompt_ids=prompt_ids) != reply.text
    verbose = transcribe(client, sound, response_format="verbose_json")
    timed = [token for segment in verbose.segments for token in segment.tokens]
    assert (timed, verbose.language) == (generate(return_timestamps=True), "german")
    translation = client.translations.create(
        model=NAME, file=wav(sound), extra_body={"temperature_fallback": False}
    )
    assert translation.text == text(task="translate", language="de") != reply.text
    assert transcribe(client, sound, languages=["fr", "nl"]).languages[0].code in ("fr", "nl")


def test_every_format_and_the_stream(client):
    file = ("a.wav", samples.sound(samples.speech(ENGLISH), container="mp3"), "audio/wav")

    def ask(**fields):
        return client.transcriptions.create(model=NAME, file=file, **fields)

    reply = ask(include=["logprobs"])
    assert words(reply.text) == words(ENGLISH)
    assert bytes(int(b) for each in reply.logprobs for b in each.bytes).decode() == f" {reply.text}"
    assert all(-5 < each.logprob < 0 for each in reply.logprobs)
    assert ask(response_format="text") == f"{reply.text}\n"
    *deltas, done = ask(stream=True, include=["logprobs"])
    assert "".join(each.delta for each in deltas) == done.text == reply.text
    assert [e.logprob for each in deltas for e in each.logprobs] == [
        each.logprob for each in reply.logprobs
    ]

    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    first, last = verbose.segments[0], verbose.segments[-1]
    assert (verbose.language, words(verbose.text)) == ("english", words(ENGLISH))
    assert verbose.duration - 1 < last.end <= verbose.duration <= verbose.usage.seconds
    assert first.no_speech_prob < 0.2 and first.avg_logprob > -1
    times = f"00:00:00,000 --> 00:00:{first.end:06.3f}".replace(".", ",")
    assert ask(response_format="srt").startswith(f"1\n{times}\n{first.text.strip()}\n\n")
    assert ask(response_format="vtt").startswith(f"WEBVTT\n\n{times.replace(',', '.')}\n")


def test_a_long_recording_loses_no_word_at_a_windows_edge(client):
    """Its one breathless sentence has no pause, and a window ends inside the word "doctor"."""
    story = " and ".join(each.rstrip(".").lower() for each in STORY)
    sound = np.concatenate([silence(29.9), samples.speech(story)])
    reply = transcribe(client, sound, response_format="verbose_json")
    said, heard = words(story), words(reply.text)
    edits = difflib.SequenceMatcher(None, said, heard).get_opcodes()
    assert all(kind in ("equal", "replace") for kind, *_ in edits), reply.text
    assert sum(stop - start for kind, start, stop, *_ in edits if kind == "replace") < 10
    assert "and the doctor told me" in " ".join(heard)
    assert len({segment.seek for segment in reply.segments}) == 2
    assert all(a.start < a.end <= b.start for a, b in pairwise(reply.segments))
    assert reply.segments[0].start == pytest.approx(29.9, abs=0.5)
    assert reply.segments[-1].end == pytest.approx(len(sound) / RATE, abs=1)


def test_noise_has_no_words(client):
    reply = transcribe(client, noise(5, level=0.003))
    assert (reply.text, reply.languages) == ("", [])
