"""Images in the prefix cache of a real model, as its events and its governor show them."""

from saltern import LLM, SamplingParams
from tests.media import samples
from tests.tiny_vision import IMAGE_TOKEN, make_tiny_vlm
from tests.vision.parts import image, text, user

PARAMS = SamplingParams(max_tokens=4, temperature=0, logprobs=1)


def about(seed, question, form="PNG"):
    url = samples.data_url(samples.encoded(samples.picture(96, 64, seed=seed), form))
    return user(text("Look closely. " * 8), image(url) | {"uuid": "cat"}, text(question * 8))


def test_events_name_an_image_by_content_and_truncate_finds_its_blocks(tmp_path):
    with LLM(make_tiny_vlm(tmp_path), threads=1, max_num_batched_tokens=24, max_num_seqs=4) as llm:

        def cached(messages):
            return llm.chat(messages, PARAMS)[0].cached_tokens

        (first,) = llm.chat(about(1, "What is it? "), PARAMS)
        tokens = first.prompt_token_ids
        start, stop = tokens.index(IMAGE_TOKEN), len(tokens) - tokens[::-1].index(IMAGE_TOKEN)
        assert cached(about(1, "Why? ", "BMP")) >= stop // 16 * 16
        assert cached(about(2, "Why? ")) == start // 16 * 16

        blocks = [b for e in llm.get_kv_cache_events() for b in e["data"].get("blocks", ())]
        keys = [key for block in blocks for key in block.get("mm_keys", ())]
        assert {(key["modality"], key["uuid"]) for key in keys} == {("image", "cat")}
        assert len({key["hash"] for key in keys}) == 2
        assert (keys[0]["start_offset"], keys[0]["position"]) == (0, start % 16)

        assert llm.resource_governor.truncate(about(1, "Why? "), about(2, "Why? "))
        assert cached(about(1, "What is it? ")) == start // 16 * 16
        assert cached(about(2, "Why? ")) > stop
