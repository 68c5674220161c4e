"""A Whisper model's control tokens, and the prompts that are made of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from saltern.contracts.errors import InvalidRequest, ModelError
from saltern.contracts.request import TranscriptRules
from saltern.formats.json_file import read_json, read_optional_json
from saltern.text.speech import mel
from saltern.text.speech.languages import CODES
from saltern.text.tokenizer import Tokenizer

Task = Literal["transcribe", "translate"]

_ENGLISH_ONLY_VOCAB_SIZE = 51_864
_FRONT_END = {
    "sampling_rate": mel.SAMPLE_RATE,
    "hop_length": mel.HOP,
    "n_fft": mel.FRAME,
    "chunk_length": mel.WINDOW // mel.SAMPLE_RATE,
    "dither": 0,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Opening:
    """What a decoder's prompt asks for."""

    context: tuple[int, ...] = ()  # text that is taken to come before the sound
    language: str | None = None  # its code
    task: Task = "transcribe"
    timestamps: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Whisper:
    tokenizer: Tokenizer
    bins: int
    max_context: int  # tokens of earlier text
    start: int
    end: int
    previous: int
    no_speech: int
    no_timestamps: int  # the timestamps follow it
    languages: Mapping[str, int]  # by code; empty if the model knows only English
    tasks: Mapping[Task, int]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_start: int | None

    @property
    def window_bytes(self) -> int:
        return mel.WINDOW_FRAMES * self.bins * 4

    def rules(self, *, timestamps: bool) -> TranscriptRules:
        return TranscriptRules(
            end=self.end,
            first_timestamp=self.no_timestamps + 1,
            timestamps=timestamps,
            latest_start=self.latest_start,
            suppressed=self.suppressed,
            suppressed_first=self.suppressed_first,
        )

    def opening(self, prompt: str, language: str | None, task: Task, timestamps: bool) -> Opening:
        """From a caller's own words."""
        if task not in ("transcribe", "translate"):
            raise InvalidRequest("task must be transcribe or translate", param="task")
        if not isinstance(prompt, str):
            raise InvalidRequest("prompt must be a string", param="prompt")
        return Opening(
            context=self._context(prompt),
            language=None if language is None else self.language_code(language, "language"),
            task=task,
            timestamps=bool(timestamps),
        )

    def language_code(self, given: object, param: str) -> str:
        """From a code, a tag such as en-US, or an English name."""
        known = self.languages or ("en",)
        if isinstance(given, str):
            word = re.split("[-_]", given[:40].strip().lower())[0]
            if (code := CODES.get(word, word)) in known:
                return code
        shown = ascii(given[:40]) if isinstance(given, str) else f"a {type(given).__name__}"
        message = f"{param} got {shown}, and this model has only {', '.join(sorted(known))}"
        raise InvalidRequest(message, param=param)

    def _context(self, text: str) -> tuple[int, ...]:
        """The end of a caller's prompt. What spells a control token or a timestamp stays text."""
        if not (text := text.strip()):
            return ()
        tail = f" {text}"[-self.max_context * self.tokenizer.longest_token_bytes :]
        runs = self.tokenizer.encode_many(re.split(r"(?<=<)(?=\|)", tail))
        return tuple(token for run in runs for token in run)[-self.max_context :]

    def text(self, tokens: Sequence[int]) -> str:
        """Without timestamps or control tokens."""
        return self.tokenizer.decode([token for token in tokens if token < self.end])

    def lead(self, opening: Opening) -> list[int]:
        """The prompt as far as the token after which the model names the language, or silence."""
        return [self.previous, *opening.context, self.start] if opening.context else [self.start]

    def prompt(self, opening: Opening) -> list[int]:
        tokens = self.lead(opening)
        if self.languages:
            assert opening.language is not None
            tokens += self.languages[opening.language], self.tasks[opening.task]
        return tokens if opening.timestamps else [*tokens, self.no_timestamps]

    def read_prompt(self, tokens: Sequence[int], param: str) -> tuple[Opening, list[int]]:
        """What a prompt asks for, and the tokens after that. Any of its parts may be left out."""
        rest = list(tokens)
        if self.start not in rest:
            rest.append(self.start)
        at = rest.index(self.start)
        context, rest = rest[:at], rest[at + 1 :]
        context = context[1:] if context[:1] == [self.previous] else context
        if any(self.end <= token <= self.no_timestamps for token in context):
            message = f"{param} has a control token that does not follow <|startoftranscript|>"
            raise InvalidRequest(message, param=param)

        def take(choices: Mapping[Any, int]) -> Any:
            found = next((name for name, token in choices.items() if rest[:1] == [token]), None)
            del rest[: found is not None]
            return found

        language, task = take(self.languages), take(self.tasks)
        plain = take({True: self.no_timestamps})
        # As the model was trained: a whole opening without <|notimestamps|> asks for them.
        whole = task is not None if self.languages else self.start in tokens
        opening = Opening(
            context=tuple(context[-self.max_context :]),
            language=language if self.languages else "en",
            task=task or "transcribe",
            timestamps=whole and not plain,
        )
        return opening, rest


def load_whisper(folder: Path, tokenizer: Tokenizer) -> Whisper:
    """Control tokens come from the tokenizer, since older checkpoints list them nowhere else."""
    config = read_json(folder / "config.json")
    settings = {**config, **read_optional_json(folder / "generation_config.json")}
    for name, value in read_optional_json(folder / "preprocessor_config.json").items():
        if value != _FRONT_END.get(name, value):
            raise ModelError(
                f"preprocessor_config.json in {folder} sets {name} to {value!r}, and only "
                f"Whisper's own {_FRONT_END[name]} is supported."
            )
    pieces = tokenizer.vocabulary.pieces
    named = {
        pieces[token].decode(errors="replace"): token for token in tokenizer.vocabulary.special
    }

    def control(*names: str) -> int:
        for name in names:
            if (token := named.get(f"<|{name}|>")) is not None:
                return token
        raise ModelError(f"The tokenizer in {folder} lacks the special <|{names[0]}|>.")

    def listed(name: str) -> tuple[int, ...]:
        tokens = settings.get(name) or []
        if isinstance(tokens, list) and all(
            type(t) is int and 0 <= t < len(pieces) for t in tokens
        ):
            return tuple(tokens)
        raise ModelError(f"{name} of {folder} must be a list of token ids.")

    latest_start = settings.get("max_initial_timestamp_index", 50)
    if latest_start is not None and (type(latest_start) is not int or latest_start < 0):
        raise ModelError(f"max_initial_timestamp_index of {folder} must be a whole number.")
    start, languages = control("startoftranscript"), {}
    tasks: dict[Task, int] = {}
    if settings.get("is_multilingual", len(pieces) > _ENGLISH_ONLY_VOCAB_SIZE):
        tasks = {"transcribe": control("transcribe"), "translate": control("translate")}
        languages = {pieces[t][2:-2].decode(): t for t in range(start + 1, min(tasks.values()))}
    return Whisper(
        tokenizer=tokenizer,
        bins=config.get("num_mel_bins", 80),
        max_context=config.get("max_target_positions", 448) // 2 - 1,
        start=start,
        end=control("endoftext"),
        previous=control("startofprev"),
        no_speech=control("nospeech", "nocaptions"),
        no_timestamps=control("notimestamps"),
        languages=languages,
        tasks=tasks,
        suppressed=listed("suppress_tokens"),
        suppressed_first=listed("begin_suppress_tokens"),
        latest_start=latest_start,
    )
