"""A damaged model is refused by name or is harmless, all the way down to the kernels."""

import shutil
from array import array
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.runner import Capacity, Slice
from saltern.contracts.errors import ModelError
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.gguf.files import read_gguf
from saltern.models.registry import build_model
from tests.damage import allocating_under, damaged, seeded
from tests.formats.samples.make import SAMPLES_FOLDER
from tests.tiny import make_tiny

CAPACITY = Capacity(
    max_model_len=16, max_slices=1, max_rows=3, max_wanted=1, block_size=16, blocks=1
)
TRAILER_BYTES = 76


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SALTERN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = make_tiny(tmp_path_factory.mktemp("sound"), vocab_size=40) / "model.safetensors"
    return path, path.read_bytes()


def run(source):
    backend = CpuBackend(build_model(open_checkpoint(source)), threads=1)
    with closing(backend.load(CAPACITY, no_progress)) as runner:
        runner.forward([Slice(array("i", [0, 0, 0]), array("i", [0]), 0, 3, 1)])
        return runner.fingerprint, runner.logits(0).tobytes()


def assert_refused_or_runs(source, cache):
    shutil.rmtree(cache, ignore_errors=True)
    with allocating_under(16 * 2**20):
        try:
            _, logits = run(source)
        except ModelError as error:
            assert str(source) in str(error)
        else:
            assert logits


@seeded(120)
@given(st.data())
def test_a_damaged_safetensors_file(weights, cache, data):
    path, sound = weights
    data_start = 8 + int.from_bytes(sound[:8], "little")
    part = data.draw(st.sampled_from([(0, 8), (8, data_start), (data_start, len(sound))]))
    path.write_bytes(data.draw(damaged(sound, *part)))

    assert_refused_or_runs(path.parent, cache)


@seeded(120)
@given(st.sampled_from(["llama-Q4_0", "llama-Q4_K_M", "qwen2-mixed"]), st.data())
def test_a_damaged_gguf_file(tmp_path_factory, cache, sample, data):
    source, path = SAMPLES_FOLDER / f"{sample}.gguf", tmp_path_factory.getbasetemp() / "hurt.gguf"
    start = min(tensor.offset_bytes for tensor in read_gguf(source)[1].values())
    # The sizes and the table of tensors are at the two ends of the header.
    part = data.draw(st.sampled_from([(0, 800), (start - 1200, start), (start, None)]))
    path.write_bytes(data.draw(damaged(source.read_bytes(), *part)))

    assert_refused_or_runs(path, cache)


@seeded(60)
@given(st.data())
def test_a_pack_with_a_damaged_trailer_is_made_again(cache, data):
    source = SAMPLES_FOLDER / "llama-Q8_0.gguf"
    shutil.rmtree(cache, ignore_errors=True)
    fingerprint, logits = run(source)
    (pack,) = cache.glob("*.pack")
    sound = pack.read_bytes()
    hurt = data.draw(damaged(sound, len(sound) - TRAILER_BYTES))
    pack.write_bytes(hurt)

    with allocating_under(16 * 2**20):
        again = run(source)

    assert again == (fingerprint, logits)
    assert pack.read_bytes() == sound
