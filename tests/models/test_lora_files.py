"""Which adapters are refused, in what words, and what a digest depends on."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.lora import read_lora
from tests.backends.driving import VOCAB
from tests.backends.random_models import write_decoder
from tests.tiny_lora import make_adapter

LAYER = "base_model.model.model.layers.1."
DOWN, UP = (f"{LAYER}self_attn.q_proj.lora_{letter}.weight" for letter in "AB")
HEAD = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("model"))


def read(folder, model, tensors=None, **settings):
    """A tensor of None is removed."""
    path = make_adapter(folder, model, **settings) / "adapter_model.safetensors"
    edited = load_file(path) | (tensors or {})
    save_file({name: each for name, each in edited.items() if each is not None}, path)
    return read_lora(folder, open_checkpoint(model))


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module, outputs=64, inputs=64):
    return {f"{module}.lora_A.weight": ones(4, inputs), f"{module}.lora_B.weight": ones(outputs, 4)}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("lora_bias", True),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("a_later_invention", 1),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", [1]),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_rslora", "no"),
        ("r", 0),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", [1]),
        ("target_modules", [1]),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ".*q_proj"),
        ("layers_to_transform", 0),
    ],
)
def test_a_setting_is_refused_by_name(model, tmp_path, key, value):
    with pytest.raises(ModelError, match=key):
        read(tmp_path, model, **{key: value})


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({DOWN: ones(4, 65)}, (DOWN, "[4, 65]", "[4, 64]")),
        ({UP: ones(64, 5)}, (UP, "rank of 4")),
        ({UP: ones(64, 4, 1)}, (UP, "[64, 4, 1]")),
        ({UP: None}, (DOWN, "lora_B")),
        ({UP: None, DOWN: None}, ("layers.1.self_attn.q_proj.lora_A.weight", "lacks")),
        ({UP: ones(64, 4) * np.inf}, (UP, "NaN or infinity")),
        ({UP: ones(64, 4) * 1e38, DOWN: ones(4, 64) * 1e38}, (UP, "overflows")),
        ({UP: np.ones((64, 4), np.int8)}, (UP, "I8")),
        (pair("model.layers.2.self_attn.q_proj"), ("layers.2.self_attn.q_proj", "does not have")),
        (pair("layers.1.self_attn.q_proj"), ("layers.1.self_attn.q_proj", "twice")),
        (pair(f"{LAYER}mlp.experts.0.up_proj"), ("experts.0.up_proj", "takes no adapter")),
        ({f"{LAYER}mlp.up_proj.lora_magnitude_vector": ones(128)}, ("lora_magnitude_vector",)),
        ({f"{LAYER}mlp.up_proj.base_layer.bias": ones(128)}, ("base_layer.bias",)),
        ({f"{LAYER}input_layernorm.weight": ones(64)}, ("input_layernorm.weight",)),
        ({HEAD: ones(VOCAB, 64)}, (HEAD, "differs")),
        ({HEAD: ones(VOCAB + 2, 64)}, (HEAD, "cannot add tokens")),
    ],
)
def test_a_tensor_is_refused_by_name(model, tmp_path, tensors, words):
    with pytest.raises(ModelError) as caught:
        read(tmp_path, model, tensors)

    assert all(word in str(caught.value) for word in words), caught.value


def test_a_rank_past_the_limit_is_refused(model, tmp_path):
    with pytest.raises(ModelError, match="rank 513; the limit is 512"):
        read(tmp_path, model, rank=513, targets=("k_proj",))


def test_a_folder_without_safetensors_is_explained(model, tmp_path):
    checkpoint = open_checkpoint(model)
    with pytest.raises(ModelError, match="No such file"):
        read_lora(tmp_path / "absent", checkpoint)
    with pytest.raises(ModelError, match=r"lacks adapter_config\.json"):
        read_lora(model, checkpoint)
    weights = make_adapter(tmp_path, model) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        read_lora(tmp_path, checkpoint)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        read_lora(tmp_path, checkpoint)


def test_a_digest_follows_what_is_computed_and_nothing_else(model, tmp_path):
    first = read(tmp_path, model).digest
    nudged = load_file(tmp_path / "adapter_model.safetensors")[UP]
    nudged[3, 1] = np.nextafter(nudged[3, 1], np.float32(9))
    changes = [{}, {"tensors": {UP: nudged}}, {"lora_alpha": 9}, {"use_rslora": True}]
    changes.append({"alpha_pattern": {"layers.1.mlp.up_proj": 1}})

    assert len({read(tmp_path, model, **change).digest for change in changes}) == len(changes)
    notes = {"lora_dropout": 0.1, "base_model_name_or_path": "other", "use_dora": False}
    assert read(tmp_path / "elsewhere", model, lora_alpha=8.0, **notes).digest == first
