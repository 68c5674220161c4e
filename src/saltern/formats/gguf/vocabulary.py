"""The tokens of a GGUF file: their spellings, their kinds, and those that end an answer."""

from dataclasses import dataclass, field

from saltern.formats.gguf.header import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_PREFIX = "tokenizer.ggml"
_ROLES = ("bos", "eos", "unknown", "seperator", "padding", "mask")  # the format's own spelling
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for few end tokens, so llama.cpp also knows them by their spelling.
_END_SPELLINGS = frozenset(
    {"</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
    | {"<|end|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]"}
    | {"<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
    | {"<\uff5cend▁of▁sentence\uff5c>"}
)


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufTokens:
    spellings: list[str] = field(repr=False)
    kinds: list[int] = field(repr=False)
    roles: dict[str, int]  # such as "bos"
    end_ids: frozenset[int]


def read_tokens(metadata: Metadata) -> GgufTokens:
    spellings = metadata.strings(f"{_PREFIX}.tokens")
    size = len(spellings)
    if not size:
        raise metadata.refuse(f"{_PREFIX}.tokens", "a list that is not empty")
    kinds = [NORMAL] * size
    if metadata.has(f"{_PREFIX}.token_type"):
        kinds = metadata.numbers(f"{_PREFIX}.token_type", size).tolist()

    defaults = _SENTENCEPIECE_IDS if metadata.get(f"{_PREFIX}.model", str) == "llama" else {}
    roles = {}
    for role in (*_ROLES, *_END_ROLES):
        given = metadata.get(f"{_PREFIX}.{role}_token_id", int, -1)
        for token in (defaults.get(role, -1), given):  # converters write -1 or 2**32 - 1 for none
            if 0 <= token < size:
                roles[role] = token

    end_ids = {roles[role] for role in _END_ROLES if role in roles}
    for token, spelling in enumerate(spellings):
        # Old files call <|im_end|> normal. In Qwen's vocabulary </s> really is, and ends nothing.
        if spelling in _END_SPELLINGS and (kinds[token] != NORMAL or spelling.startswith("<|")):
            kinds[token] = CONTROL
            end_ids.add(token)
    return GgufTokens(spellings=spellings, kinds=kinds, roles=roles, end_ids=frozenset(end_ids))
