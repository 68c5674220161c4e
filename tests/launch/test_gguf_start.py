"""The commands and `LLM` take a GGUF file."""

import gguf
import httpx
import pytest

from saltern import LLM
from saltern.contracts.errors import InvalidOption, ModelError
from tests.formats.samples.make import SAMPLES_FOLDER
from tests.gguf_writing import write_gguf
from tests.launch.commands import saltern, serving

SAMPLE = SAMPLES_FOLDER / "llama-Q4_K_M.gguf"


def test_serve_names_the_types_and_chats():
    with serving(SAMPLE) as server:
        body = {"messages": [{"role": "user", "content": "salt"}], "max_tokens": 4}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body | {"ignore_eos": True})
        assert "quantization Q4_K+Q6_K," in server.log
    assert reply.json()["usage"]["completion_tokens"] == 4


def test_doctor_names_the_types_or_the_damage(tmp_path):
    result = saltern("doctor", SAMPLE)
    for fact in ("is supported", "Quantization   Q4_K+Q6_K", "Chat template  found", "KV cache"):
        assert fact in result.stdout

    (tmp_path / "cut.gguf").write_bytes(SAMPLE.read_bytes()[:100_000])
    result = saltern("doctor", tmp_path / "cut.gguf")
    assert result.returncode == 1
    assert "cut.gguf is cut short" in result.stderr
    assert "is supported" not in result.stdout


def test_a_quantized_file_is_not_quantized_again():
    with pytest.raises(InvalidOption, match="already quantized"):
        LLM(SAMPLE, quantization="int8")


def test_sampling_defaults_come_from_the_file(tmp_path, caplog):
    reader = gguf.GGUFReader(SAMPLES_FOLDER / "llama-floats.gguf")
    metadata = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}

    def suggesting(**values):
        keys = {f"general.sampling.{name}": value for name, value in values.items()}
        return write_gguf(tmp_path / "model.gguf", metadata | keys, tensors)

    with LLM(suggesting(temp=0.7, top_k=20, mirostat=2)) as llm:
        assert (llm.served.defaults.temperature, llm.served.defaults.top_k) == (0.7, 20)
        assert (llm.hf_model_dir, llm.hf_model_config["hidden_size"]) == (tmp_path, 96)
    assert "general.sampling.mirostat, which saltern does not apply" in caplog.text
    with pytest.raises(ModelError, match=r"model\.gguf has a bad top_p"):
        LLM(suggesting(top_p=7.0))
    LLM(tmp_path, generation_config="none").shutdown()

    for wrong in ("warm", ["warm"], [0.5, 0.7]):
        with pytest.raises(ModelError, match=r"model\.gguf has a bad temperature"):
            LLM(suggesting(temp=wrong, mirostat=2))
    caplog.clear()
    with LLM(tmp_path, generation_config="none") as llm:
        assert llm.served.defaults.temperature is None
    assert "mirostat" not in caplog.text
