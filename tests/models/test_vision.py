"""SmolVLM against transformers, and what its config and processor files may say."""

import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoConfig

from saltern import LLM
from saltern.backends import choice
from saltern.backends.cpu.backend import CpuBackend
from saltern.contracts.errors import InvalidOption, ModelError
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.launch.commands.doctor import doctor
from saltern.models.config import Config
from saltern.models.registry import build_model, check_supported
from saltern.models.vision.siglip import read_vision
from tests.backends.driving import load
from tests.media.samples import picture
from tests.models.reference import MAX_MEAN_KL, mean_kl, saltern_logprobs
from tests.models.vision_reference import example
from tests.tiny import edit_json
from tests.tiny_vision import SMOLVLM, make_tiny_vlm

PROCESSOR = "preprocessor_config.json"
CLIP = {"image_mean": [0.48, 0.2, 0.41], "image_std": [0.27, 0.4, 0.2], "rescale_factor": 0.003}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def divergence(folder, case, **options):
    return mean_kl(
        case.logprobs, saltern_logprobs(folder, case.tokens, tiles=case.tiles, **options)
    )


def test_smolvlm_agrees_with_transformers():
    folder = find_model(SMOLVLM)
    case = example(folder, [picture(640, 480)], do_image_splitting=False)
    print(f"{SMOLVLM}: mean KL {(kl := divergence(folder, case)):.1e}")
    assert kl < MAX_MEAN_KL


def test_each_tile_must_be_in_its_place(tiny):
    case = example(tiny, [picture(96, 64), picture(30, 90, seed=1)])
    assert len(case.tiles) == 8
    assert divergence(tiny, case) < MAX_MEAN_KL
    assert divergence(tiny, case, quantization="int8") < 0.02
    first, second, *rest = case.tiles
    swapped = [replace(first, data=second.data), replace(second, data=first.data), *rest]
    assert divergence(tiny, replace(case, tiles=swapped)) > 10 * MAX_MEAN_KL


def test_the_shapes_of_the_larger_models_and_another_normalization(tmp_path):
    """As in SmolVLM2-2.2B, a head has 72 dimensions and the patches leave some pixels over."""
    sizes = {"image_size": 93, "patch_size": 6, "hidden_size": 144}
    folder = make_tiny_vlm(tmp_path, "smolvlm", scale_factor=3, **sizes)
    edit_json(folder / PROCESSOR, **CLIP)
    case = example(folder, [picture()], do_image_splitting=False)
    assert divergence(folder, case) < MAX_MEAN_KL
    edit_json(folder / PROCESSOR, image_mean=CLIP["image_mean"][::-1])
    assert divergence(folder, case) > MAX_MEAN_KL


def test_the_fingerprint_covers_the_normalization_wherever_it_is_saved(copy):
    def fingerprint():
        with load(copy) as runner:
            return runner.fingerprint

    usual, settings = fingerprint(), json.loads((copy / PROCESSOR).read_text())
    edit_json(copy / PROCESSOR, **CLIP)
    assert fingerprint() != usual
    edit_json(copy / "processor_config.json", image_processor=settings)
    assert fingerprint() == usual


def test_the_footprint_counts_the_tower(tiny):
    model = build_model(open_checkpoint(tiny))
    whole, text = (CpuBackend(each).footprint for each in (model, replace(model, tower=None)))
    tensors = open_checkpoint(tiny).tensors.values()
    stored = sum(each.shape[0] * each.row_bytes for each in tensors if "vision" in each.name)
    assert stored < whole.weight_bytes - text.weight_bytes < 2 * stored
    assert (whole.media.tile_bytes, whole.media.tile_tokens, text.media) == (64 * 64 * 3, 16, None)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_absent_keys_take_the_defaults_of_transformers(family):
    spelled_out = AutoConfig.for_model(family).vision_config.to_dict()
    assert read_vision(Config({})) == read_vision(Config(spelled_out))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"scale_factor": 3}, "scale_factor.*divisor.*8 patches"),
        ({"text_config": {"model_type": "falcon"}}, r"text_config\.model_type"),
        ({"vision_config": {"num_channels": 4}}, r"vision_config\.num_channels"),
        ({"vision_config": {"num_attention_heads": 7}}, r"vision_config\.num_attention_heads"),
        ({"vision_config": {"image_size": [64, 32]}}, r"vision_config\.image_size"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, r"vision_config\.hidden_act"),
        ({"architectures": ["Idefics3Model"]}, "Idefics3Model"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tiny, values, message):
    with pytest.raises(ModelError, match=message):
        check_supported({**open_checkpoint(tiny).config, **values})


@pytest.mark.parametrize(
    "values", [{"image_std": [1, 0, 1]}, {"image_mean": [1, 2]}, {"image_mean": float("nan")}]
)
def test_a_bad_normalization_is_named(copy, values):
    edit_json(copy / PROCESSOR, **values)
    with pytest.raises(ModelError, match=f"{next(iter(values))} in {PROCESSOR}"):
        build_model(open_checkpoint(copy))


def test_only_the_native_backend_runs_a_tower(tiny, copy, monkeypatch, capsys):
    (copy / "model.safetensors").unlink()  # so this is known before any download
    with pytest.raises(InvalidOption, match=r"native backend.*--backend torch"):
        LLM(str(copy), backend="torch")
    monkeypatch.setattr(choice, "count_gpus", lambda: 1)
    monkeypatch.setattr(choice, "_cuda_obstacle", lambda: None)
    doctor(str(tiny), ModelOptions(), EngineOptions())
    shown = capsys.readouterr().out
    assert "native after all" in shown and "image, video; a tile fills 16 tokens" in shown
