"""What a user does with the newer families: serve, chat, update and ask `doctor`."""

import json

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from saltern import LLM
from saltern.contracts.errors import ModelError
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.launch.commands.doctor import doctor
from saltern.models.registry import build_model
from tests.http.managing import answer, fresh_answer, ok
from tests.http.serving import CHAT, COMPLETIONS, HELLO, serve
from tests.models.families import make_family
from tests.models.reference import (
    MAX_MEAN_KL,
    edit_config,
    mean_kl,
    reference_logprobs,
    saltern_logprobs,
)
from tests.models.test_smollm2 import PROSE
from tests.tiny import SMOL_VOCAB_SIZE
from tests.tools.families import HARMONY
from tests.weights import as_body, as_folder, tensors_of, trained

GPT2 = "openai-community/gpt2"
UPDATE = "/update_weights"
MARKERS = ["start", "channel", "constrain", "message", "end", "call", "return"]


def test_gpt2_matches_transformers_and_completes_text():
    folder = find_model(GPT2)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(PROSE)[:200]
    expected = reference_logprobs(folder, tokens)
    assert mean_kl(expected, saltern_logprobs(folder, tokens)) < MAX_MEAN_KL

    with LLM(GPT2, threads=1) as llm, serve(llm.served) as server:
        prompts = [tokenizer.decode(tokens[:length]) for length in (10, 30)]
        reply = server.reply(COMPLETIONS, prompt=prompts, max_tokens=1, temperature=0)
        refused = server.post(CHAT, messages=HELLO)
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [tokenizer.decode([expected[length - 1].argmax()]) for length in (10, 30)]
    assert refused.status_code == 400 and "--chat-template" in refused.text


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    make_family("gpt_oss_mxfp4", folder, vocab_size=SMOL_VOCAB_SIZE + len(MARKERS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(HARMONY)
    return folder


def test_gpt_oss_speaks_harmony_and_takes_new_mxfp4_weights(gpt_oss, tmp_path):
    tensors = tensors_of(gpt_oss)
    scales = "model.layers.0.mlp.experts.down_proj_scales"
    changed = {scales: tensors[scales] + 1}
    tool = {"name": "tide", "description": "Tides", "parameters": {"type": "object"}}
    tool["parameters"] |= {"properties": {}, "additionalProperties": False}
    with LLM(gpt_oss, threads=1) as llm, serve(llm.served) as server:
        reply = server.reply(
            CHAT,
            messages=HELLO,
            tools=[{"type": "function", "function": tool}],
            tool_choice="required",
            logit_bias={SMOL_VOCAB_SIZE + MARKERS.index("end"): 100},  # so that it thinks briefly
            seed=0,
            return_token_ids=True,
        )
        before = answer(server.http)
        damaged = server.http.post(UPDATE, content=as_body({scales: tensors[scales] | 255}))
        ok(server.http.post(UPDATE, content=as_body(changed)))
        after = answer(server.http)

    (choice,) = reply["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("tide", {})
    assert SMOL_VOCAB_SIZE + MARKERS.index("channel") in choice["token_ids"]
    assert damaged.status_code == 400 and scales in damaged.text
    assert after == fresh_answer(as_folder(tensors | changed, gpt_oss, tmp_path))
    assert after[1] != before[1]


def test_doctor_names_mxfp4(gpt_oss, capsys):
    assert doctor(str(gpt_oss), ModelOptions(), EngineOptions(quantization="int8")) == 0
    assert "Quantization   MXFP4+int8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"intermediate_size": 100}, r"gate_up_proj_blocks .* \[6, 256, 2, 16\], but"),
        ({"hidden_size": 64, "num_local_experts": 5}, r"router\.weight .* \[6, 64\], but"),
        ({"model_type": "mixtral"}, "quantization_config.*mxfp4"),
    ],
)
def test_mxfp4_weights_must_match_the_config(gpt_oss, tmp_path, values, message):
    edit_config(as_folder(tensors_of(gpt_oss), gpt_oss, tmp_path), **values)
    with pytest.raises(ModelError, match=message):
        build_model(open_checkpoint(tmp_path))


def test_a_trainer_may_spell_names_otherwise_than_the_published_files(tmp_path):
    saved = make_family("gpt2", tmp_path / "saved")
    bare = {name.removeprefix("transformer."): each for name, each in tensors_of(saved).items()}
    published = as_folder(bare, saved, tmp_path / "published")
    as_folder(trained(tensors_of(saved), seed=1), published, saved)
    state = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16).state_dict()
    assert {"lm_head.weight", "transformer.wte.weight"} < state.keys()
    with LLM(published, threads=1) as llm, serve(llm.served) as server:
        twice = {name: bare["ln_f.bias"].clone() for name in ("ln_f.bias", "transformer.ln_f.bias")}
        assert "given twice" in server.http.post(UPDATE, content=as_body(twice)).text
        ok(server.http.post(UPDATE, content=as_body({k: v.clone() for k, v in state.items()})))
        assert answer(server.http) == fresh_answer(saved)


def test_longrope_is_short_unless_a_longer_context_is_asked_for(tmp_path, caplog):
    folder = make_family("phi4", tmp_path)
    short = fresh_answer(folder)
    assert "short context, of 512 tokens. --max-model-len gives up to 4096" in caplog.text
    assert fresh_answer(folder, max_model_len=512) == short
    fingerprint, choice = fresh_answer(folder, max_model_len=513)
    assert fingerprint != short[0] and choice != short[1]
