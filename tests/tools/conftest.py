import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

from saltern import LLM
from saltern.text.chat_files import load_chat_template
from tests.tools.families import FAMILIES, FIRST_SPARE, SPECIAL


@pytest.fixture(scope="session")
def marked_folder(tiny_model, tmp_path_factory):
    """The tiny model, with the special tokens of every family."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("marked") / "model")
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text()
        for token, marker in zip(added[FIRST_SPARE:], SPECIAL, strict=True):
            text = text.replace(json.dumps(token["content"]), json.dumps(marker))
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="session")
def marked_llm(marked_folder):
    with LLM(marked_folder, served_model_name="tiny", threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def with_template(marked_llm, marked_folder):
    @cache
    def build(template, **parsers):
        served = marked_llm.served
        found = load_chat_template(marked_folder, served.tokenizer, template, **parsers)
        return replace(served, chat_template=found)

    return build


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture
def model(family, with_template):
    return with_template(family.template)
