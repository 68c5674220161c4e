import pytest

from saltern.backends.cpu.backend import CpuBackend
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from saltern.text.tokenizer import Tokenizer
from tests.engine.rig import Rig


@pytest.fixture(scope="session")
def model(tiny_model):
    return build_model(open_checkpoint(tiny_model))


@pytest.fixture(scope="session")
def vocabulary(tiny_model, model):
    return Tokenizer(tiny_model, vocab_size=model.vocab_size).vocabulary


@pytest.fixture
def make_rig(model, vocabulary):
    rigs = []

    def make(threads=1, **options):
        rigs.append(Rig(CpuBackend(model, threads=threads), vocabulary, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        if not rig.runner.closed:
            rig.engine.close()


@pytest.fixture
def alone(make_rig):
    """Answer a request with no neighbour, no cache and no chunking."""
    rig = make_rig(blocks=512, max_num_batched_tokens=512, enable_prefix_caching=False)
    return lambda request: rig.run(request)[0]
