import pytest

from saltern import LLM
from tests.batch.files import NAME
from tests.tiny_lora import make_adapter


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    return {"pirate": str(make_adapter(tmp_path_factory.mktemp("lora") / "pirate", tiny_model))}


@pytest.fixture(scope="module")
def served(tiny_model, adapters):
    with LLM(tiny_model, served_model_name=NAME, threads=1, lora_modules=adapters) as llm:
        yield llm.served


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"
