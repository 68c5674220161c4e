from pathlib import Path

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from saltern.formats.hub import find_model
from saltern.text.tokenizer import Tokenizer
from tests.text.folders import copy_tokenizer, load, make_sentencepiece
from tests.tiny import edit_json

_SENTENCEPIECE = {
    "llama": {},
    "llama-legacy": {"legacy": True, "add_bos_token": False, "add_eos_token": True},
    "llama-no-space": {"add_prefix_space": False},
    "mistral": {"family": "mistral"},
    "mistral-metaspace": {"family": "mistral", "metaspace": True},
}


@pytest.fixture(scope="session", params=["135M", "360M", "qwen2", "as-saved", *_SENTENCEPIECE])
def folder(request, tmp_path_factory, smol) -> Path:
    """Each kind of tokenizer in turn."""
    kind = request.param
    if kind in ("135M", "360M"):
        return find_model(f"HuggingFaceTB/SmolLM2-{kind}-Instruct", weights=False)
    path = tmp_path_factory.mktemp(kind)
    if kind in _SENTENCEPIECE:
        return make_sentencepiece(path, **_SENTENCEPIECE[kind])
    copy_tokenizer(smol, path)
    if kind == "qwen2":
        edit_json(path / "config.json", model_type="qwen2")
    else:
        edit_json(path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return path


@pytest.fixture(scope="session")
def tokenizer(folder) -> Tokenizer:
    return load(folder)


@pytest.fixture(scope="session")
def reference(folder) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def smol_tokenizer(smol) -> Tokenizer:
    return load(smol)
