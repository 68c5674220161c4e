"""Loads a folder's tokenizer files into the pipeline that transformers' AutoTokenizer would run.

That is not always the one in tokenizer.json: for some tokenizer classes, transformers keeps the
file's vocabulary and merges and puts its own steps around them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import read_json, read_optional_json

_TOKEN_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_ENCODER_CLASSES = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_pipeline(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Return the pipeline, and the text of its named tokens, such as `eos_token`."""
    pipeline = _read_pipeline(folder)
    pipeline.no_padding()
    pipeline.no_truncation()
    config = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read_optional_json(folder / "special_tokens_map.json")
    tokenizer_class = _tokenizer_class(config, read_optional_json(folder / "config.json"))
    try:
        _apply_class(pipeline, tokenizer_class, config)
        named = _add_tokens(pipeline, _CLASS_TOKENS.get(tokenizer_class, {}) | config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{folder / 'tokenizer_config.json'} has a malformed token or setting ({error!r}). "
            "Download it again."
        ) from None
    return pipeline, named


def _read_pipeline(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        others = [name for name in ("tokenizer.model", "vocab.json") if (folder / name).exists()]
        if not others:
            raise ModelError(f"{path} is missing. Copy it from the model's repository.")
        raise ModelError(
            f"{folder} has {others[0]} but no tokenizer.json, which is the form that saltern "
            "reads. Write one with transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    with suppress(OSError, ValueError):
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())
    # Slower, but it reads other encodings and names the common kinds of damage.
    data = json.dumps(read_json(path)).encode()
    try:
        return tokenizers.Tokenizer.from_buffer(data)
    except ValueError as error:
        raise ModelError(f"{path} is not a tokenizer ({error}). Download it again.") from None


def _tokenizer_class(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    family = model_config.get("model_type")
    if family == "mistral":
        return "TokenizersBackend"
    if family == "qwen2" or (family == "qwen3" and not declared):
        return "Qwen2Tokenizer"
    return str(declared or _ENCODER_CLASSES.get(str(family))).removesuffix("Fast")


def _apply_class(pipeline: tokenizers.Tokenizer, name: str, config: Mapping[str, Any]) -> None:
    byte_level = isinstance(pipeline.decoder, decoders.ByteLevel)
    prefix_space = config.get("add_prefix_space")
    if name in ("GPT2Tokenizer", "RobertaTokenizer") and byte_level:
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name == "Qwen2Tokenizer" and byte_level:
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(QWEN_WORD), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
            ]
        )
    elif name == "LlamaTokenizer" and not byte_level:
        scheme = "always" if config.get("legacy") else "first"
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if prefix_space is False:
            scheme = "never"
        else:
            steps.append(decoders.Strip(content=" ", left=1))
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        pipeline.decoder = decoders.Sequence(steps)
    elif name == "BertTokenizer" and isinstance(pipeline.model, models.WordPiece):
        pipeline.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        pipeline.decoder = decoders.WordPiece()
    elif name == "XLMRobertaTokenizer" and isinstance(pipeline.model, models.Unigram):
        scheme = "never" if prefix_space is False else "always"
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)


def lower_first(pipeline: tokenizers.Tokenizer) -> None:
    """sentence-transformers' do_lower_case. It is a step, so special tokens keep their capitals."""
    rest = [] if pipeline.normalizer is None else [pipeline.normalizer]
    pipeline.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])


def _add_tokens(pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Add the tokens that only the config lists, and return the named ones."""
    listed = config.get("added_tokens_decoder") or {}
    pipeline.add_tokens([_added_token(listed[key]) for key in sorted(listed, key=int)])

    named = {name: config[name] for name in _TOKEN_NAMES if config.get(name)}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named |= extra
        extra = []
    named_tokens = {name: _added_token(entry) for name, entry in named.items()}
    present = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_special_tokens(
        [
            token
            for token in (*named_tokens.values(), *map(_added_token, extra))
            if token.content not in present and pipeline.token_to_id(token.content) is not None
        ]
    )
    return {name: token.content for name, token in named_tokens.items()}


def _added_token(entry: str | Mapping[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags)
