import pytest

from saltern.backends.cpu.library import available_tiers
from tests.backends.motley import write_motley
from tests.backends.random_models import write_decoder

# No size is a whole number of vectors, groups or strips, and the window cuts through spans.
AWKWARD = {
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "max_position_embeddings": 2048,
    "use_sliding_window": True,
    "sliding_window": 300,
    "max_window_layers": 1,
    "attention_bias": True,
}


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("awkward"), **AWKWARD)


@pytest.fixture(scope="session")
def awkward_f16(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("awkward-f16"), dtype="F16", **AWKWARD)


@pytest.fixture(scope="session")
def motley(tmp_path_factory):
    return write_motley(tmp_path_factory.mktemp("motley"))


@pytest.fixture(params=available_tiers())
def tier(request, monkeypatch):
    monkeypatch.setenv("SALTERN_CPU_TIER", request.param)
    return request.param
