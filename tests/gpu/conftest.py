import numpy as np
import pytest

from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.backends.random_models import write_decoder
from tests.gpu.devices import VOCAB


def widen(tensors):
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.random.default_rng(len(name)).normal(0, 0.3, (VOCAB, 64)).astype("<f4")


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    """By how many of their two layers slide."""
    window = {"use_sliding_window": True, "sliding_window": 20}
    settings = [{}, window | {"max_window_layers": 1}, window | {"max_window_layers": 0}]
    folders = [
        write_decoder(tmp_path_factory.mktemp("small"), vocab_size=VOCAB, edit=widen, **each)
        for each in settings
    ]
    return [build_model(open_checkpoint(folder)) for folder in folders]
