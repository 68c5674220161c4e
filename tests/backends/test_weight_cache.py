import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from saltern.contracts.errors import ModelError, SalternError
from saltern.contracts.progress import no_progress
from tests.backends.driving import VOCAB, load, random_tokens, run_alone
from tests.tiny import make_tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SALTERN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(folder):
    """Return whether the weights were packed, and what the model then is."""
    bars = []

    def progress(label, total_bytes):
        bars.append(label)
        return no_progress(label, total_bytes)

    with load(folder, progress=progress) as runner:
        answer = run_alone(runner, random_tokens(5, seed=0)).tobytes()
        return bool(bars), (runner.fingerprint, answer)


def test_weights_are_packed_once_even_by_engines_that_start_together(awkward):
    with ThreadPoolExecutor(3) as threads:
        starts = [*threads.map(start, [awkward] * 3), start(awkward)]
    assert sum(packed for packed, _ in starts) == 1
    assert len({model for _, model in starts}) == 1


def test_a_copy_elsewhere_has_the_same_fingerprint(awkward, tmp_path):
    assert start(shutil.copytree(awkward, tmp_path / "copy")) == start(awkward)


def test_new_weights_in_the_same_file_replace_the_pack(tmp_path, cache):
    _, (old_fingerprint, old_answer) = start(make_tiny(tmp_path / "m", vocab_size=VOCAB, seed=1))
    packed, (fingerprint, answer) = start(make_tiny(tmp_path / "m", vocab_size=VOCAB, seed=2))
    assert packed and fingerprint != old_fingerprint and answer != old_answer
    assert len(list(cache.glob("*.pack"))) == 1


@pytest.mark.parametrize("config", [{"rms_norm_eps": 1e-3}, {"rope_theta": 500.0}])
def test_the_config_is_part_of_the_fingerprint(tmp_path, config):
    _, (plain, _) = start(make_tiny(tmp_path / "plain", vocab_size=VOCAB))
    _, (changed, _) = start(make_tiny(tmp_path / "changed", vocab_size=VOCAB, **config))
    assert plain != changed


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-68] + (99).to_bytes(4, "little") + data[-64:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    ],
    ids=["empty", "cut", "another version", "digest"],
)
def test_a_pack_that_does_not_match_is_made_again(awkward, cache, damage):
    first = start(awkward)
    (pack,) = cache.glob("*.pack")
    pack.write_bytes(damage(pack.read_bytes()))
    assert start(awkward) == first


def test_an_unusable_cache_folder_names_the_remedy(awkward, cache):
    cache.write_text("a file, not a folder")
    with pytest.raises(SalternError, match="SALTERN_CACHE"):
        start(awkward)


def test_weights_that_are_not_finite_are_refused_by_name(tmp_path, cache):
    file = make_tiny(tmp_path / "m", vocab_size=VOCAB) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] = float("nan")
    save_file(tensors, file)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj"):
        start(file.parent)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
