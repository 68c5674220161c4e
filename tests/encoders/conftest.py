"""Three trained encoders, each loaded once, and a server on two of them."""

import pytest

from saltern import LLM
from saltern.formats.hub import find_model
from tests.encoders.samples import E5, MARCO, MINILM
from tests.http.serving import serve, wait_until


def loaded(name):
    with LLM(name) as llm:
        yield llm


@pytest.fixture(scope="session")
def minilm():
    yield from loaded(MINILM)


@pytest.fixture(scope="session")
def e5():
    yield from loaded(E5)


@pytest.fixture(scope="session")
def marco():
    yield from loaded(MARCO)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A random BERT with MiniLM's tokenizer, for tests that need many steps."""
    from tests.tiny import make_tiny_encoder

    find_model(MINILM)
    folder = tmp_path_factory.mktemp("tiny-bert")
    return make_tiny_encoder(folder, pooling="mean", max_seq_length=64)


@pytest.fixture(scope="module")
def servers(minilm, marco):
    with serve(minilm.served) as first, serve(marco.served) as second:
        yield first, second


def unharmed(server):
    yield server
    wait_until(server.is_idle)
    assert len(server.reply("/pooling", input="Hi")["data"]) == 1


@pytest.fixture
def embedder(servers):
    yield from unharmed(servers[0])


@pytest.fixture
def ranker(servers):
    yield from unharmed(servers[1])
