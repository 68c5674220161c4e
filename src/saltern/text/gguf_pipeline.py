"""Rebuilds a tokenizer from a GGUF file, which keeps the tokens but only names the other steps."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from saltern.contracts.errors import ModelError
from saltern.formats.gguf.files import read_gguf
from saltern.formats.gguf.header import Metadata
from saltern.formats.gguf.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    GgufTokens,
    read_tokens,
)
from saltern.formats.json_file import damaged
from saltern.text.pipeline import QWEN_WORD

logger = logging.getLogger(__name__)

_PREFIX = "tokenizer.ggml"
_NAMED = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "mask": "mask_token",
}
_LONGEST_PIECE = 256  # characters; deriving a piece's merges takes time quadratic in its length
_MAX_MERGES = 2**21


@dataclass(frozen=True, slots=True)
class _Splitting:
    """How byte-level BPE cuts a text into words before it merges within each."""

    patterns: tuple[str, ...]  # each cuts the pieces that the last one left
    whole_words: bool = False  # a word that is a token is not built from merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # to Unicode's NFC


_GPT2_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORD = QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_WORD = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS: Mapping[str, _Splitting] = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2_WORD, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": _Splitting((_GPT2_WORD,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2_WORD))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0"),
        _Splitting((_LLAMA3_WORD,), whole_words=True, adds_bos=True),
    ),
    "smaug-bpe": _Splitting((_LLAMA3_WORD,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((QWEN_WORD,), composes=True)),
    "tekken": _Splitting((_TEKKEN_WORD,), whole_words=True, adds_bos=True),
}


def rebuild_pipeline(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, int]]:
    """Return the pipeline, the text of its named tokens, and the ids of its ordinary ones."""
    metadata, _ = read_gguf(path)
    model = metadata.get(f"{_PREFIX}.model", str)
    if model not in ("gpt2", "llama"):
        raise metadata.refuse(f"{_PREFIX}.model", "gpt2 (byte-level BPE) or llama (SentencePiece)")
    if metadata.has(f"{_PREFIX}.suppress_tokens"):
        raise metadata.refuse(f"{_PREFIX}.suppress_tokens", "absent for the model to be supported")
    tokens = read_tokens(metadata)
    ids = _unique_ids(tokens)
    if model == "gpt2":
        splitting = _splitting(metadata)
        pipeline, adds_bos = _byte_level(metadata, ids, splitting), splitting.adds_bos
    else:
        pipeline, adds_bos = _sentencepiece(metadata, ids, tokens), True
    pipeline.post_processor = _ends(metadata, tokens.roles, adds_bos)

    # These stay in the model too, since that is the only way to choose their ids.
    added = []
    for token, kind in enumerate(tokens.kinds):
        if kind not in (NORMAL, BYTE):
            spelling = tokens.spellings[token]
            del ids[spelling]
            if kind in (CONTROL, UNKNOWN, USER_DEFINED):
                added.append(AddedToken(spelling, special=kind != USER_DEFINED, normalized=False))
    pipeline.add_tokens(added)
    roles = tokens.roles
    named = {name: tokens.spellings[roles[role]] for role, name in _NAMED.items() if role in roles}
    return pipeline, named, ids


def _unique_ids(tokens: GgufTokens) -> dict[str, int]:
    """Map spellings to ids. An empty or repeated one is respelled in place, and marked unused."""
    spellings = tokens.spellings
    ids = dict(zip(spellings, range(len(spellings)), strict=True))
    if len(ids) == len(spellings) and "" not in ids:
        return ids
    taken, ids = ids, {}
    for token, spelling in enumerate(spellings):
        if not spelling or spelling in ids:
            spelling = f"[unused {token}]"
            while spelling in taken:
                spelling += "]"
            spellings[token], tokens.kinds[token] = spelling, UNUSED
        ids[spelling] = token
    return ids


def _splitting(metadata: Metadata) -> _Splitting:
    key = f"{_PREFIX}.pre"
    name = metadata.get(key, str, "")
    if not name:
        logger.warning(
            "%s does not name its pre-tokenizer (%s), so text may be split otherwise than in "
            "training. Use a newer conversion of the model.",
            metadata.path,
            key,
        )
    elif name not in _SPLITTINGS:
        raise metadata.refuse(key, f"a supported pre-tokenizer ({', '.join(_SPLITTINGS)})")
    return _SPLITTINGS[name or "default"]


def _byte_level(
    metadata: Metadata, ids: dict[str, int], splitting: _Splitting
) -> tokenizers.Tokenizer:
    merges = []
    for merge in metadata.strings(f"{_PREFIX}.merges"):
        left, _, right = merge.partition(" ")
        if left + right in ids:  # llama.cpp bears with other merges, and the library does not
            merges.append((left, right))
    try:
        model = models.BPE(ids, merges, ignore_merges=splitting.whole_words)
    except Exception as error:  # the library has no narrower class
        raise damaged(metadata.path, f"its merges do not fit its tokens ({error})") from None
    pipeline = tokenizers.Tokenizer(model)
    if splitting.composes:
        pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in splitting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece(
    metadata: Metadata, ids: dict[str, int], tokens: GgufTokens
) -> tokenizers.Tokenizer:
    unknown = tokens.spellings[tokens.roles["unknown"]]
    merges = _merges_from_scores(metadata, ids, tokens)
    pipeline = tokenizers.Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    after = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(f"{_PREFIX}.add_space_prefix", bool, True):
        before.append(normalizers.Prepend("▁"))  # also after each special token, as in llama.cpp
        after.append(decoders.Strip(content=" ", left=1))
    pipeline.normalizer = normalizers.Sequence(before)
    pipeline.decoder = decoders.Sequence(after)
    return pipeline


def _merges_from_scores(
    metadata: Metadata, ids: Mapping[str, int], tokens: GgufTokens
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    scores = metadata.numbers(f"{_PREFIX}.scores", len(ids)).tolist()
    pieces = {
        piece: token
        for piece, token in ids.items()
        if tokens.kinds[token] == NORMAL and len(piece) <= _LONGEST_PIECE
    }
    if len({scores[token] for token in pieces.values()}) == 1:
        scores = range(0, -len(ids), -1)  # converted without scores: earlier pieces came first
    # Equal scores, as on runs of spaces, go to the leftmost pair. So a long left side comes first.
    cuts = (
        (-scores[token], -cut, -len(piece), piece)
        for piece, token in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    merges = list(islice(cuts, _MAX_MERGES + 1))
    if len(merges) > _MAX_MERGES:
        raise ModelError(
            f"This model is not supported: {_PREFIX}.tokens in {metadata.path} "
            f"implies more than {_MAX_MERGES:,} merges."
        )
    return [(piece[:-minus_cut], piece[-minus_cut:]) for _, minus_cut, _, piece in sorted(merges)]


def _ends(
    metadata: Metadata, roles: Mapping[str, int], adds_bos: bool
) -> processors.TemplateProcessing:
    """What goes around a plain prompt."""

    def added(role: str, default: bool) -> list[str]:
        if not metadata.get(f"{_PREFIX}.add_{role}_token", bool, default):
            return []
        if role not in roles:
            raise metadata.refuse(f"{_PREFIX}.{role}_token_id", "the id of a token")
        return [role]

    first, last = added("bos", adds_bos), added("eos", False)
    return processors.TemplateProcessing(
        single=[*first, "$A", *last], special_tokens=[(role, roles[role]) for role in first + last]
    )
