"""Adapters on a quantized vision model, and their refusal by a model that takes none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from saltern import LLM, InvalidOption, SamplingParams
from tests.adapters.calls import load, unload
from tests.http.serving import refusal, serve
from tests.media import samples
from tests.tiny_lora import make_adapter
from tests.tiny_vision import make_tiny_vlm
from tests.tiny_whisper import make_tiny_whisper
from tests.vision.parts import image, text, user


def test_an_image_is_answered_by_each_adapter_of_a_quantized_model(tmp_path):
    model = make_tiny_vlm(tmp_path / "model")
    modules = {name: make_adapter(tmp_path / name, model, seed=at) for at, name in enumerate("ab")}
    talk = user(image(samples.data_url(samples.encoded(samples.picture()))), text("What is it?"))
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)
    with LLM(model, threads=1, quantization="int8", lora_modules=modules) as llm:

        def ask(name):
            (result,) = llm.chat(talk, params, adapter=name)
            return result.cached_tokens, result.outputs[0].logprobs

        names = [None, "a", "b"]
        cached, alone = zip(*map(ask, names), strict=True)
        assert cached == (0, 0, 0) and alone[0] != alone[1] != alone[2] != alone[0]
        with ThreadPoolExecutor(3) as pool:
            cached, together = zip(*pool.map(ask, names), strict=True)
        assert all(cached) and together == alone


def test_whisper_takes_none(folders, tmp_path):
    model = make_tiny_whisper(tmp_path)
    with pytest.raises(InvalidOption, match="--lora-modules"):
        LLM(model, lora_modules={"a": folders.a})
    with LLM(model, threads=1) as llm, serve(llm.served) as server:
        for response in (load(server.http, "a", folders.a), unload(server.http, "a")):
            assert "speech recognition" in refusal(response)
