"""An adapter that peft saved predicts what peft predicts. `-s` prints figures."""

import random
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Config,
)

from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.models.lora import read_lora
from tests.gguf_writing import convert, small_sentencepiece, write_gguf
from tests.models.families import make_family
from tests.models.reference import MAX_BF16_KL, MAX_MEAN_KL, mean_kl, saltern_logprobs
from tests.models.test_smollm2 import PROSE
from tests.tiny import SIZES, SMOL, make_tiny
from tests.tiny_lora import make_adapter
from tests.tiny_vision import make_tiny_vlm

VOCAB_SIZE = 320
TOKENS = random.Random(0).choices(range(1, VOCAB_SIZE), k=110)
EVERY = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
PATTERNS = EVERY | {
    "rank_pattern": {"^model.layers.0.self_attn.q_proj": 20, "q_proj": 2, r"1\.mlp\..*": 7},
    "alpha_pattern": {"down_proj": 3.5, "layers.1.self_attn.k_proj": 30},
}
SOME_LAYERS = {
    "target_modules": ["q_proj", "up_proj", "model.layers.0.mlp.down_proj"],
    "exclude_modules": ["1.mlp.up_proj"],
    "layers_to_transform": [1],
    "layers_pattern": "layers",
}
CASES = {
    "patterns": ("llama", PATTERNS),
    "rslora": ("llama", PATTERNS | {"use_rslora": True}),
    "some layers": ("llama", SOME_LAYERS),
    "an expression": ("llama", {"target_modules": r".*\.0\..*(k|gate)_proj"}),
    "embedding and head": ("llama", ENDS),
    "a scaled embedding, tied": ("gemma3", ENDS),
    "a tied head alone, capped": ("gemma2", {"target_modules": ["lm_head"]}),
    "fused": ("phi3", EVERY),
    "fused and transposed": ("gpt2", EVERY | {"fan_in_fan_out": True}),
    "beside experts": ("gpt_oss", {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.fixture(autouse=True)
def quiet_peft():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE)


def base(folder):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    sees = (folder / "processor_config.json").exists()
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return loader.from_pretrained(folder, **settings)


def save_with_peft(model, folder, settings):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=5, lora_alpha=6, **settings)
    adapted = get_peft_model(base(model), config)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.normal_(std=0.15)
    adapted.save_pretrained(folder)
    return folder


def peft_logprobs(model, adapter, tokens):
    with torch.no_grad():
        logits = PeftModel.from_pretrained(base(model), adapter)(torch.tensor([tokens])).logits
    return logits[0].double().log_softmax(-1).numpy()


def assert_matches(expected, served, adapter, tokens=TOKENS, bound=MAX_MEAN_KL, **options):
    adapted = mean_kl(expected, saltern_logprobs(served, tokens, adapter=adapter, **options))
    plain = mean_kl(expected, saltern_logprobs(served, tokens, **options))
    print(f"mean KL {adapted:.1e}, and {plain:.1e} without the adapter")
    assert adapted < bound < plain / 5


@pytest.mark.parametrize("case", CASES)
def test_each_setting_and_layout_matches_peft(llama, tmp_path, case):
    family, settings = CASES[case]
    model = llama if family == "llama" else make_family(family, tmp_path, vocab_size=VOCAB_SIZE)
    adapter = save_with_peft(model, tmp_path / "adapter", settings)
    expected = peft_logprobs(model, adapter, TOKENS)

    assert_matches(expected, model, adapter, arithmetic="portable")
    assert mean_kl(expected, saltern_logprobs(model, TOKENS, adapter=adapter)) < MAX_BF16_KL


def test_gguf_and_quantized_bases_take_the_same_adapter(llama, tmp_path):
    """A GGUF file orders the heads' rows otherwise, and quantization rotates the activations."""
    targets = ["q_proj", "k_proj", "down_proj", *ENDS["target_modules"]]
    adapter = save_with_peft(llama, tmp_path, {"target_modules": targets})
    expected = peft_logprobs(llama, adapter, TOKENS)
    metadata, weights = convert(llama)
    gguf = write_gguf(tmp_path / "model.gguf", metadata | small_sentencepiece(), weights, "F32")

    assert_matches(expected, gguf, adapter, arithmetic="portable")
    assert_matches(expected, llama, adapter, bound=0.01, quantization="int8")
    assert_matches(expected, llama, adapter, bound=0.5, quantization="int4")


def test_a_vision_model_takes_an_adapter_of_its_language_model_only(tmp_path):
    model = make_tiny_vlm(tmp_path)
    text = save_with_peft(model, tmp_path / "text", {"target_modules": ".*text_model.*[qv]_proj"})
    both = save_with_peft(model, tmp_path / "both", {"target_modules": ["q_proj"]})

    assert_matches(peft_logprobs(model, text, TOKENS[:20]), model, text, TOKENS[:20])
    with pytest.raises(ModelError, match=r"vision_model\S*q_proj\.lora_A.* takes no adapter"):
        read_lora(both, open_checkpoint(model))


def test_gemma3_passes_over_the_tower_that_it_never_runs(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = Gemma3Config(
        text_config=SIZES | {"vocab_size": VOCAB_SIZE},
        vision_config=vision | {"num_attention_heads": 1, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    adapter = save_with_peft(tmp_path, tmp_path / "both", {"target_modules": ["v_proj"]})
    tower = save_with_peft(tmp_path, tmp_path / "tower", {"target_modules": ["fc1"]})

    assert_matches(peft_logprobs(tmp_path, adapter, TOKENS), tmp_path, adapter, bound=1e-5)
    with pytest.raises(ModelError, match=r"fc1\.lora_A.* takes no adapter"):
        read_lora(tower, open_checkpoint(tmp_path))


def test_smollm2_matches_peft(tmp_path):
    model = find_model(SMOL)
    tokens = AutoTokenizer.from_pretrained(model).encode(PROSE)[:48]
    adapter = make_adapter(tmp_path, model, rank=16)

    assert_matches(peft_logprobs(model, adapter, tokens), model, adapter, tokens)
