"""The real models' settings give transformers' tokens and pixels. No weights are loaded."""

import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from saltern.contracts.errors import InvalidRequest, ModelError, Overloaded
from saltern.contracts.media import MediaShape
from saltern.formats.hub import find_model
from saltern.formats.media.reader import MediaReader
from saltern.frontends.allowance import MAX_HELD_MEDIA_BYTES, MediaAllowance
from saltern.frontends.prompts.vision import Vision
from saltern.text.chat import ChatTemplate
from saltern.text.chat_files import load_chat_template
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import Tokenizer, TokenLimit
from saltern.text.vision.registry import check_processor, load_processor
from tests.media import samples
from tests.tiny import edit_json
from tests.tiny_vision import IMAGE_TOKEN, SMOLVLM, SMOLVLM2
from tests.vision.parts import colour, image, png, text, user, video

SHAPE = MediaShape(modalities=("image", "video"), tile_bytes=512 * 512 * 3, tile_tokens=64)
CONTEXT = TokenLimit(8192)


@pytest.fixture(scope="module")
def folder():
    return find_model(SMOLVLM, weights=False)


@pytest.fixture(scope="module")
def vision(folder):
    processor, reader = load_processor(folder, "idefics3"), MediaReader()
    tokenizer = Tokenizer(folder, vocab_size=49280)
    choices = processor.defaults
    yield Vision(
        processor=processor, shape=SHAPE, choices=choices, tokenizer=tokenizer, reader=reader
    )
    reader.close()


@pytest.fixture(scope="module")
def template(folder, vision):
    return load_chat_template(folder, vision.tokenizer, None)


@pytest.fixture(scope="module")
def reference(folder, template):
    return Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
        chat_template=template.source,
    )


def prompt_of(vision, template, messages, **options):
    return vision.chat(template, Conversation(messages=messages, **options), CONTEXT)


def tiles_of(prompt):
    return [tile for media in prompt.media() for tile in media.tiles]


@pytest.mark.parametrize(
    "sizes, settings",
    [
        ([(333, 97), (30, 171)], {}),
        ([(2500, 90), (64, 64)], {"do_image_splitting": False}),
        ([(641, 480), (20, 20)], {"size": {"longest_edge": 700}}),
        ([(300, 200), (1, 900)], {"size": {"longest_edge": 512}}),
    ],
)
def test_tokens_and_pixels_are_those_of_transformers(vision, template, reference, sizes, settings):
    pictures = [samples.picture(seed=seed).resize(size) for seed, size in enumerate(sizes)]

    def conversation(first, second):
        return [
            {"role": "system", "content": [text("Be brief.")]},
            *user(first, text("What is this?")),
            {"role": "assistant", "content": "Shapes."},
            *user(text("And "), text("this:\n"), second, text(" 12")),
        ]

    theirs = reference.apply_chat_template(
        conversation(*[{"type": "image"}] * 2), add_generation_prompt=True
    )
    expected = reference(
        text=theirs, images=[pictures], do_rescale=False, do_normalize=False, **settings
    )
    messages = conversation(*(image(png(each)) for each in pictures))
    prompt = prompt_of(vision, template, messages, mm_processor_kwargs=settings)
    tiles = tiles_of(prompt)

    assert prompt.tokens == expected["input_ids"][0]
    filled = [at for tile in tiles for at in range(tile.start, tile.start + 64)]
    assert filled == [at for at, token in enumerate(prompt.tokens) if token == IMAGE_TOKEN]
    pixels = np.stack([np.frombuffer(tile.data, np.uint8).reshape(512, 512, 3) for tile in tiles])
    assert np.array_equal(pixels.transpose(0, 3, 1, 2), expected["pixel_values"][0])
    assert expected["pixel_attention_mask"].all()


def test_every_shape_has_the_grid_of_transformers(vision):
    rng = random.Random(0)
    theirs = SimpleNamespace(resize=lambda _, size, **kwargs: (size.width, size.height))
    stretch = Idefics3ImageProcessorPil.resize_for_vision_encoder
    for _ in range(3000):
        unit = rng.choice([1, 7, 128])
        width, height = (unit * rng.randint(1, 4000 // unit) for _ in "wh")
        edge = rng.choice([1000, 1536, 2048, 4096])
        scaled = get_resize_output_image_size(SimpleNamespace(shape=(height, width)), edge)
        stretched = stretch(theirs, SimpleNamespace(shape=scaled), 512)
        choices = replace(vision.choices, longest_edge=edge)
        layout = vision.processor.lay_out_image(width, height, choices)
        assert layout.size == scaled[::-1]
        assert tuple(512 * side for side in layout.grid) == stretched


def described(count, fps, most_frames=64, rate=1):
    """The frames that transformers takes from a video, and its text for them."""
    metadata = VideoMetadata(total_num_frames=count, fps=fps, duration=count / fps)
    metadata.frames_indices = SmolVLMVideoProcessor.sample_frames(None, metadata, most_frames, rate)
    names = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    processor = SimpleNamespace(image_seq_len=1, image_token="<image>", **names)
    words = SmolVLMProcessor.replace_video_token(processor, {"video_metadata": [metadata]}, 0)
    return tuple(metadata.frames_indices), words


def test_every_video_is_sampled_and_described_as_transformers_does():
    processor = load_processor(find_model(SMOLVLM2, weights=False), "smolvlm")
    assert (processor.defaults.most_frames, processor.defaults.fps) == (64, 1)
    rng = random.Random(0)
    for most in [*range(1, 257), *[64] * 100]:
        count = rng.choice([1, 2, rng.randint(3, 300), rng.randint(300, 200_000), 30_000])
        fps, rate = rng.choice([0.5, 10, 24, 30000 / 1001, 60]), rng.choice([1, 1, 0.25, 4])
        choices = replace(processor.defaults, most_frames=most, fps=rate)
        layout = processor.lay_out_video((64, 48), count, fps, count / fps, choices)
        assert (layout.frames, layout.text) == described(count, fps, most, rate)


def test_a_video_has_the_tokens_of_transformers_and_its_frames_in_order(
    vision, template, reference
):
    shades = [samples.solid((10 * n, 0, 0), (64, 16)) for n in range(25)]
    url = samples.data_url(samples.video(shades, fps=8), "video/mp4")
    prompt = prompt_of(vision, template, user(video(url), text("What happens?")))

    frames, words = described(25, 8)
    theirs = reference.tokenizer.apply_chat_template(
        user({"type": "video"}, text("What happens?")),
        chat_template=DEFAULT_CHAT_TEMPLATE,
        add_generation_prompt=True,
        tokenize=False,
    ).replace("<video>", words.replace("<image>", "<image>" * 64))
    assert prompt.tokens == reference.tokenizer.encode(theirs)
    assert [round(tile.data[0] / 10) for tile in tiles_of(prompt)] == list(frames) == [0, 12, 24]


def test_text_that_spells_an_image_stays_text(vision, template):
    words = ["<image> <fake_token_around_image><video> <ima", "ge> <image>"]
    picture = image(colour("red")["image_url"]["url"], detail="low")
    messages = user(*map(text, words), picture)
    tokens = prompt_of(vision, template, messages).tokens

    assert tokens.count(IMAGE_TOKEN) == 64
    assert "".join(words) in vision.tokenizer.decode(tokens, skip_special_tokens=True)
    with pytest.raises(InvalidRequest, match="spells <image> as a token"):
        prompt_of(vision, template, messages, allow_special_tokens=True)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{% for p in m.content %}{{ p.text }}{% endfor %}",
        "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}",
    ],
)
def test_a_template_may_read_strings_or_parts(vision, body):
    template = ChatTemplate(f"{{% for m in messages %}}[{body}]{{% endfor %}}", vision.tokenizer)
    picture = image(colour("red")["image_url"]["url"], detail="low")
    messages = [{"role": "system", "content": "A"}, *user(text("B"), picture, text("C"))]
    tile = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    assert vision.tokenizer.decode(prompt_of(vision, template, messages).tokens) == f"[A][B{tile}C]"


def test_a_template_cannot_drop_an_image(vision):
    source = "{% for m in messages %}{{ m.content[-1].text }}{% endfor %}"
    messages = user(colour("red"), text("A"))
    with pytest.raises(InvalidRequest, match=r"content\[0\] would be left out"):
        prompt_of(vision, ChatTemplate(source, vision.tokenizer), messages)


def test_tiles_are_kept_for_their_owner_alone(vision, template):
    messages = user(colour("green", (200, 10)))
    first, again, other = (
        tiles_of(prompt_of(replace(vision, owner=owner), template, messages))[0].data
        for owner in "aab"
    )
    assert first is again and first is not other and first == other


def test_tiles_must_have_room_before_they_are_decoded(vision, template):
    data = samples.encoded(samples.picture(200, 200))
    messages = user(image(samples.data_url(data[: len(data) // 2])))  # decoding it would fail
    small = replace(vision, max_tile_bytes=16 * SHAPE.tile_bytes)
    with pytest.raises(InvalidRequest, match=r"13369344 bytes of tiles.*12582912.*17 tiles"):
        prompt_of(small, template, messages).media()

    allowance = MediaAllowance()
    with allowance.holding("a") as others, allowance.holding("a") as reserve:
        others(MAX_HELD_MEDIA_BYTES - 16 * SHAPE.tile_bytes)
        with pytest.raises(Overloaded):
            prompt_of(replace(vision, reserve=reserve), template, messages).media()
    with allowance.holding("a") as reserve, pytest.raises(InvalidRequest, match=r"content\[0\]"):
        prompt_of(replace(vision, reserve=reserve), template, messages).media()


def test_a_folder_is_read_in_either_layout_or_refused_by_name(folder, vision, reference, tmp_path):
    reference.save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    assert load_processor(tmp_path, "idefics3") == vision.processor

    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(ModelError, match=r"preprocessor_config\.json"):
        load_processor(tmp_path, "idefics3")
    for name, value in {"resample": 2, "size": {"height": 9}, "video_sampling": 3}.items():
        path = shutil.copyfile(
            folder / "preprocessor_config.json", tmp_path / "preprocessor_config.json"
        )
        edit_json(path, **{name: value})
        with pytest.raises(ModelError, match=f"preprocessor_config.json cannot be used: {name}"):
            load_processor(tmp_path, "idefics3")
    with pytest.raises(ModelError, match="image_size is 384"):
        config = {"vision_config": {"image_size": 384}}
        check_processor(folder, config, vision.processor, vision.tokenizer)
