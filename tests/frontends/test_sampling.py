import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.errors import InvalidRequest, ModelError
from saltern.contracts.sampling import SamplingParams, model_defaults

# Field: its key in generation_config.json, its built-in value, and values to try.
FIELDS = {
    "max_tokens": ("max_new_tokens", 16, [0, 8, 40]),
    "temperature": ("temperature", 1.0, [0, 0.9, 1.0]),
    "top_p": ("top_p", 1.0, [0.5, 1.0]),
    "top_k": ("top_k", 0, [0, 1, 50]),
    "min_p": ("min_p", 0.0, [0, 0.1]),
    "presence_penalty": ("presence_penalty", 0.0, [0, -1.5]),
    "frequency_penalty": ("frequency_penalty", 0.0, [0, 2]),
    "repetition_penalty": ("repetition_penalty", 1.0, [1.0, 1.2]),
}
some_fields = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from([None, *field[2]]) for name, field in FIELDS.items()}
)


def resolve(file=None, *, room=100, **request):
    return SamplingParams(**request).resolve(
        model_defaults(file or {}), vocab_size=1000, room=room, default_max_tokens=16
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(asked=some_fields, file=some_fields)
def test_the_request_beats_the_file_which_beats_the_default(asked, file):
    sampling = resolve({FIELDS[name][0]: value for name, value in file.items()}, **asked)
    for name, (_, default, _) in FIELDS.items():
        candidates = (asked.get(name), file.get(name), default)
        assert getattr(sampling, name) == next(value for value in candidates if value is not None)


@pytest.mark.parametrize(
    ("file", "asked", "room", "lengths"),
    [
        ({}, {}, 5, (0, 5)),
        ({"max_new_tokens": 2048, "min_new_tokens": 50}, {}, 10, (10, 10)),
        ({"min_new_tokens": 50}, {"max_tokens": 3}, 100, (3, 3)),
        ({"max_new_tokens": 8}, {"min_tokens": 30}, 100, (30, 30)),
    ],
)
def test_default_lengths_give_way(file, asked, room, lengths):
    sampling = resolve(file, room=room, **asked)
    assert (sampling.min_tokens, sampling.max_tokens) == lengths


def test_only_sampling_values_are_read_from_the_file():
    file = {"do_sample": False, "max_length": 20, "seed": 3, "eos_token_id": [1, 2]}
    assert model_defaults(file) == SamplingParams()


@pytest.mark.parametrize("key", ["max_new_tokens", "temperature", "top_k"])
@pytest.mark.parametrize("value", ["8", -2, True, math.nan])
def test_a_bad_value_in_the_file_is_named(key, value):
    with pytest.raises(ModelError, match=f"generation_config.json has a bad {key}"):
        model_defaults({key: value})


def test_seeds():
    params = SamplingParams()
    assert len({params.resolve(params, vocab_size=9, room=1).seed for _ in range(8)}) == 8
    seeds = [resolve(seed=seed).seed for seed in (0, -1, -(2**63), 2**64 - 1)]
    assert seeds == [0, 2**64 - 1, 2**63, 2**64 - 1]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"temperature": 1e-300}, {"temperature": 0}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 2**40}, {"top_k": 0}),
        ({"top_p": 0}, {"top_k": 1, "top_p": 1}),
        ({"top_k": np.int64(5), "min_p": np.float32(0.5)}, {"top_k": 5, "min_p": 0.5}),
        ({"stop": "end"}, {"stop": ("end",)}),
        ({"stop": ["cut \ud83e", "é" * 512]}, {"stop": ("cut \ufffd", "é" * 512)}),
        ({"stop_token_ids": [5, 999, 5]}, {"stop_token_ids": (5, 999)}),
        ({"logit_bias": {"7": -100, 0: 1}}, {"logit_bias": ((7, -100), (0, 1))}),
        ({"skip_special_tokens": False}, {"skip_special_tokens": False}),
    ],
)
def test_values_reach_the_engine_in_one_form(asked, expected):
    sampling = resolve(**asked)
    assert {name: getattr(sampling, name) for name in expected} == expected


BAD = {
    "n": [0, 129, 1.0, True, "2", 10**5000],
    "best_of": [0, 129],
    "max_tokens": [-1, 2**63, [1]],
    "min_tokens": [-1],
    "temperature": [-0.1, math.nan, math.inf, 1e39, 10**400, True, "hot\ud83e"],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [2],
    "seed": [2**64, -(2**63) - 1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, 1e-50, 1e39],
    "logit_bias": [[1], {"cat": 1}, {-3: 1}, {1000: 1}, {1: 101}, {1: math.nan}, {1: 1, "1": 2}],
    "stop": ["", [""], [7], 7, ["a"] * 65, "é" * 513],
    "stop_token_ids": [5, "5", [-3], [1000], [True], [1.0]],
    "ignore_eos": [1, "no"],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [21],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_names_its_field(name):
    for value in BAD[name]:
        with pytest.raises(InvalidRequest, match=name) as caught:
            resolve(**{name: value})
        assert caught.value.param == name
        assert str(caught.value).isascii() and len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"n": 100000}, "128, got 100000"),
        ({"n": 3, "best_of": 2}, r"at least n \(3\), got 2"),
        ({"max_tokens": 0, "min_tokens": 1}, r"at most max_tokens \(0\), got 1"),
    ],
)
def test_a_message_gives_the_limit_and_the_value(asked, message):
    with pytest.raises(InvalidRequest, match=message):
        SamplingParams(**asked)


def test_later_changes_to_a_list_do_not_reach_the_params():
    stop = ["a"]
    params = SamplingParams(stop=stop)
    stop.append("")
    assert params.stop == ("a",)
