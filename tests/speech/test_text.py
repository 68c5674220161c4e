"""The spectrogram, prompts and token rules against transformers, and what is made of an answer."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, WhisperFeatureExtractor, WhisperTokenizer
from transformers.generation import logits_process

from saltern import ModelError, Segment, Transcript
from saltern.engine.recording.transcript import allowed_after
from saltern.text.speech import pauses
from saltern.text.speech.languages import NAMES
from saltern.text.speech.mel import WINDOW, log_mel
from saltern.text.speech.segments import read_spans
from saltern.text.speech.whisper import load_whisper
from saltern.text.tokenizer import Tokenizer
from tests.media import samples
from tests.speech.recordings import RATE, noise
from tests.tiny_whisper import WHISPER_VOCAB_SIZE


@pytest.fixture(scope="module")
def whisper(whisper_folder):
    return load_whisper(whisper_folder, Tokenizer(whisper_folder, vocab_size=WHISPER_VOCAB_SIZE))


@pytest.mark.parametrize(
    ("make", "bins"),
    [
        (samples.speech, 80),
        (lambda: noise(30), 128),
        (lambda: noise(29.995), 80),
        (lambda: noise(1 / RATE), 80),
    ],
)
def test_the_spectrogram_is_that_of_transformers(make, bins):
    sound = make()
    features = WhisperFeatureExtractor(bins)(sound, sampling_rate=RATE).input_features
    np.testing.assert_allclose(log_mel(sound, bins), features[0].T, atol=2e-4)


@pytest.mark.parametrize(
    ("prompt", "language", "task", "timestamps"),
    [
        ("", "en", "transcribe", False),
        ("", "Haitian Creole", "translate", True),
        (" Zoë's café, in 東京.\n", "de", "transcribe", True),
    ],
)
def test_a_prompt_has_the_tokens_of_transformers(
    whisper, whisper_folder, prompt, language, task, timestamps
):
    reference = WhisperTokenizer.from_pretrained(
        whisper_folder, language=language, task=task, predict_timestamps=timestamps
    )
    earlier = reference.get_prompt_ids(prompt).tolist() if prompt else []
    opening = whisper.opening(prompt, language, task, timestamps)
    assert whisper.prompt(opening) == earlier + reference.prefix_tokens
    assert whisper.read_prompt([*whisper.prompt(opening), 5], "prompt") == (opening, [5])


def test_a_callers_prompt_stays_text_and_only_its_end_counts(whisper):
    text = "a <|translate|><|1.00|> b"
    context = whisper.opening("word " * 10**5 + text, "en-GB", "transcribe", False).context
    assert len(context) == 223 and max(context) < whisper.end
    assert whisper.tokenizer.decode(context).endswith(f"word {text}")


def test_languages_and_english_only_models(whisper, whisper_folder, tmp_path):
    settings = json.loads((whisper_folder / "generation_config.json").read_text())
    assert {f"<|{code}|>": t for code, t in whisper.languages.items()} == settings["lang_to_id"]
    assert whisper.languages.keys() <= NAMES.keys()
    shutil.copy(whisper_folder / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"is_multilingual": false}')
    english = load_whisper(tmp_path, whisper.tokenizer)
    opening = english.opening("", "english", "transcribe", False)
    assert english.prompt(opening) == [whisper.start, whisper.no_timestamps]
    with pytest.raises(ValueError, match="only en"):
        english.opening("", "de", "transcribe", False)
    (tmp_path / "preprocessor_config.json").write_text('{"hop_length": 80}')
    with pytest.raises(ModelError, match="hop_length"):
        load_whisper(tmp_path, whisper.tokenizer)


@pytest.mark.usefixtures("one_torch_thread")
def test_the_rules_allow_the_tokens_that_transformers_allows(whisper, whisper_folder):
    config, random = GenerationConfig.from_pretrained(whisper_folder), np.random.default_rng(0)
    reference = logits_process.LogitsProcessorList(
        [
            logits_process.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, 1),
            logits_process.SuppressTokensLogitsProcessor(config.suppress_tokens),
            logits_process.WhisperTimeStampLogitsProcessor(config, 1),
        ]
    )
    rules, shapes = whisper.rules(timestamps=True), set()
    for _ in range(4):
        output = []
        for _ in range(8):
            logits = random.normal(0, 1, WHISPER_VOCAB_SIZE).astype(np.float32)
            logits[rules.first_timestamp :] -= random.uniform(1, 5)
            logits[rules.end + 1 : rules.first_timestamp] = -np.inf  # we also forbid languages
            scores = reference(torch.tensor([[whisper.start, *output]]), torch.tensor(logits[None]))
            allowed = allowed_after(output, rules, logits)
            assert (allowed == scores[0].isfinite().numpy()).all()
            shapes.add((allowed[: rules.end].any(), allowed[rules.first_timestamp :].any()))
            output.append(int(np.flatnonzero(allowed)[random.integers(1, 40) % allowed.sum()]))
    assert len(shapes) == 3


@pytest.mark.parametrize(
    ("tokens", "spans", "used"),
    [
        ([1, 2], [(0, 2, 0, 500)], 500),
        ([1000, 1, 1100], [(0, 3, 0, 100)], 500),
        ([1000, 1, 1100, 1120, 2, 1900], [(0, 3, 0, 100), (3, 6, 120, 500)], 500),
        ([1000, 1, 1100, 1100], [(0, 3, 0, 100)], 100),
        ([1000, 1, 1100, 1100, 2, 3], [(0, 3, 0, 100)], 100),
        ([1010, 1, 2], [(0, 3, 10, 500)], 500),
    ],
)
def test_an_unfinished_segment_is_left_to_the_next_window(tokens, spans, used):
    tick = RATE // 50
    found, length = read_spans(tokens, 1000, 500 * tick)
    assert [(s.tokens.start, s.tokens.stop, s.start / tick, s.stop / tick) for s in found] == spans
    assert length == used * tick


def test_a_window_ends_in_a_pause():
    sound = noise(40)
    sound[27 * RATE : round(27.3 * RATE)] *= 0.1
    sound[29 * RATE : round(29.05 * RATE)] = 0  # as within a word
    assert 27 < pauses.window_end(sound, 0) / RATE < 27.3
    assert not pauses.is_pause(sound, pauses.window_end(sound, 0))
    sound[27 * RATE : round(27.3 * RATE)] *= 0.1
    assert pauses.is_pause(sound, pauses.window_end(sound, 0))
    assert pauses.window_end(sound, len(sound) - WINDOW) == len(sound)
    assert 27 < pauses.gap_near(sound, round(26.9 * RATE)) / RATE < 27.3


def test_no_text_can_break_a_subtitle_file():
    unused = dict.fromkeys(("id", "seek", "temperature", "avg_logprob", "compression_ratio"), 0)
    text = " a\n\nb --> <i>&"
    segment = Segment(start=59.9996, end=3725.02, text=text, tokens=[], no_speech_prob=0, **unused)
    transcript = Transcript(duration=4000, segments=[segment])
    assert transcript.srt() == "1\n00:01:00,000 --> 01:02:05,020\na b -> <i>&\n\n"
    cue = "00:01:00.000 --> 01:02:05.020\na b --&gt; &lt;i&gt;&amp;"
    assert transcript.vtt() == f"WEBVTT\n\n{cue}\n\n"
