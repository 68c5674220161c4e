import pytest

from saltern import LLM
from saltern.formats.hub import find_model
from tests.speech.recordings import NAME
from tests.tiny_whisper import WHISPER, make_tiny_whisper


@pytest.fixture
def one_torch_thread():
    """Beside another busy process, torch's threads spend far longer waiting than working."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def whisper_folder():
    return find_model(WHISPER)


@pytest.fixture(scope="session")
def babbler_folder(tmp_path_factory):
    return make_tiny_whisper(tmp_path_factory.mktemp("babbler"), max_target_positions=24)


@pytest.fixture(scope="module")
def babbler(babbler_folder):
    """A random model, whose every answer is doubtful."""
    with LLM(babbler_folder, served_model_name=NAME, threads=1, kv_cache_size="32MiB") as llm:
        yield llm
