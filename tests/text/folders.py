"""Tokenizer folders in the layouts that real models use."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from saltern.text.tokenizer import Tokenizer
from tests.tiny import edit_json

BRACKET_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}"
    "{% else %}[INST]{{ m.role }}: {{ m.content | trim }} [/INST]{% endif %}"
    "{% endfor %}"
)
_CORPUS = [
    "the tide fills the pans and the sun takes the water , leaving salt",
    "user: what is the time ? system: answer in one word",
    "<s> and </s> and [INST] or [/INST] <|im_end|> 0123456789 café",
]

_FRAGMENTS = [" ", "  ", "\n", "\n\n", "\t", "1", "23", "the", " salt", "'s", ".", "é", "e\u0301"]
_FRAGMENTS += ["🦩", "鱻", "\x00", "\ufeff", "<", "|", ">", "[", "INST", "s"]
fragments = st.sampled_from(_FRAGMENTS) | st.text(max_size=3)


def texts(*extra: str) -> st.SearchStrategy[str]:
    choices = fragments | st.sampled_from(extra) if extra else fragments
    return st.lists(choices, max_size=12).map("".join)


def load(folder: Path) -> Tokenizer:
    size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    return Tokenizer(folder, vocab_size=size)


def copy_tokenizer(source: Path, folder: Path) -> Path:
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(source / name, folder / name)
    return folder


def make_sentencepiece(
    folder: Path, *, metaspace: bool = False, family: str = "llama", **config: Any
) -> Path:
    """A small BPE with byte fallback. Older files add the first space in a normalizer."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(_CORPUS, tokenizers.trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {name: index for index, name in enumerate(dict.fromkeys(names))}
    merges = [tuple(pair) for pair in model["merges"]]

    pipeline = tokenizers.Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    if metaspace:
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        pipeline.normalizer = normalizers.Sequence(steps)
    pipeline.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    pipeline.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]"])
    pipeline.add_special_tokens([AddedToken("[/INST]", lstrip=True, normalized=False)])
    pipeline.add_tokens([AddedToken("<think>", normalized=False)])
    pipeline.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    pipeline.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": BRACKET_TEMPLATE,
    }
    edit_json(folder / "tokenizer_config.json", **defaults | config)
    edit_json(folder / "config.json", model_type=family)
    return folder
