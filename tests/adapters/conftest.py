from types import SimpleNamespace

import pytest

from tests.tiny_lora import make_adapter


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """Three adapters of the tiny model, which a test must not change."""
    home = tmp_path_factory.mktemp("adapters")
    return SimpleNamespace(
        **{name: make_adapter(home / name, tiny_model, seed=at) for at, name in enumerate("abc")}
    )
