import functools

import pytest

from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from saltern.text.tokenizer import Tokenizer
from tests.engine.rig import Rig
from tests.engine.targets import USUAL, compare_as_promised, left_out, make_backend, targets_of
from tests.models.families import make_family


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and (targets := targets_of(metafunc.definition)):
        metafunc.parametrize("target", targets, ids=str, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-backends"):
        dropped = set(left_out(item for item in items if item.get_closest_marker("parity")))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="module")
def target(request):
    return getattr(request, "param", USUAL)


@pytest.fixture(scope="session")
def model(tiny_model):
    return build_model(open_checkpoint(tiny_model))


@pytest.fixture(scope="session")
def vocabulary(tiny_model, model):
    return Tokenizer(tiny_model, vocab_size=model.vocab_size).vocabulary


@pytest.fixture(scope="session")
def model_of(model, tmp_path_factory):
    @functools.cache
    def make(family):
        folder = make_family(family, tmp_path_factory.mktemp(family))
        return build_model(open_checkpoint(folder))

    return lambda target: model if target.family == USUAL.family else make(target.family)


@pytest.fixture
def make_rig(target, model_of, vocabulary, monkeypatch):
    rigs = []

    def make(threads=1, **options):
        backend = make_backend(target.backend, model_of(target), threads)
        rigs.append(Rig(compare_as_promised(backend, monkeypatch), vocabulary, **options))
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
