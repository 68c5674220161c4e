"""The real bytes of each token, from the parts of a tokenizer.json."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from saltern.contracts.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = frozenset({"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"})
_CLINGING = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")  # no space goes before them


@dataclass(frozen=True, slots=True)
class Vocabulary:
    pieces: Sequence[bytes] = field(repr=False)  # what each id adds to running text; b"" if unused
    special: frozenset[int]
    strips_first_space: bool = False  # encoding puts a space before a text, so decoding drops one


def build_vocabulary(
    *,
    tokens: Mapping[str, int],
    added: Mapping[str, int],
    special: frozenset[int],
    decoder: Mapping[str, Any] | None,
    size: int,
) -> Vocabulary:
    """Ids from `size` up are left out, since the model has no row for them."""
    steps = _steps(decoder)
    kinds = [step["type"] for step in steps]
    read: Callable[[str], bytes]
    read_added: Callable[[str], bytes]
    if kinds == ["ByteLevel"]:
        read, read_added = _byte_level_reader(), str.encode
    elif kinds == ["WordPiece"]:
        read = read_added = partial(_wordpiece_bytes, steps[0]["prefix"], steps[0]["cleanup"])
    elif set(kinds) <= _SENTENCEPIECE_STEPS and (space := _space_symbol(steps)):
        read = read_added = partial(_sentencepiece_bytes, space, "ByteFallback" in kinds)
    else:
        raise ModelError(
            f"tokenizer.json has a decoder that is not supported ({', '.join(kinds) or 'none'}). "
            "Supported: byte-level BPE, WordPiece, and SentencePiece with or without byte fallback."
        )
    pieces = [b""] * size
    for source, reader in ((added, read_added), (tokens, read)):
        for text, token in source.items():
            if token < size:
                pieces[token] = reader(text)
    return Vocabulary(
        pieces=tuple(pieces),
        special=frozenset(token for token in special if token < size),
        strips_first_space=any(_strips_first_space(step) for step in steps),
    )


def _steps(decoder: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if decoder is None:
        return []
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


def _byte_level_reader() -> Callable[[str], bytes]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves, and the rest from U+0100 up."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    table = {byte if byte in visible else next(spare): byte for byte in range(256)}

    def read(text: str) -> bytes:
        try:
            return codecs.charmap_encode(text, "strict", table)[0]
        except UnicodeEncodeError:  # an entry outside that alphabet stands for itself
            return text.encode()

    return read


def _space_symbol(steps: Sequence[Mapping[str, Any]]) -> str | None:
    """What stands for a space, or None if the steps do more to a token than that."""
    symbols: list[str | None] = []
    fused = False
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": str(symbol)}:
                symbols.append(symbol)
            case {"type": "Replace", "pattern": {"String": str(symbol)}, "content": " "}:
                symbols.append(symbol)
            case {"type": "Fuse"}:
                fused = True
            case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0} if fused:
                pass
            case {"type": "Replace" | "Strip"}:
                return None
    return symbols[0] if len(symbols) == 1 else None


def _sentencepiece_bytes(space: str, byte_fallback: bool, text: str) -> bytes:
    if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(text)):
        return bytes.fromhex(byte[1])
    return text.replace(space, " ").encode()


def _wordpiece_bytes(prefix: str, cleanup: bool, text: str) -> bytes:
    """A token begins a word, unless its prefix says that it continues one."""
    if text.startswith(prefix):
        return text.removeprefix(prefix).encode()
    return text.encode() if cleanup and text.startswith(_CLINGING) else b" " + text.encode()


def _strips_first_space(step: Mapping[str, Any]) -> bool:
    if step["type"] == "WordPiece":
        return True
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])
