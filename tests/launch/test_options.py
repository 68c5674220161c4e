"""Options are checked where they are made, and each refusal names its option."""

from pathlib import Path

import pytest

from saltern import InvalidOption
from saltern.contracts.options import EngineOptions, ModelOptions, ProcessOptions, ServerOptions
from saltern.launch.options.commands import COMMANDS


@pytest.mark.parametrize(
    ("given", "size_bytes"),
    [
        ("512MiB", 512 * 2**20),
        ("1.5 GiB", 3 * 2**29),
        ("2GB", 2 * 10**9),
        ("64kib", 65536),
        ("4096", 4096),
        (4096, 4096),
    ],
)
def test_sizes_take_units(given, size_bytes):
    assert EngineOptions(kv_cache_size=given).kv_cache_size == size_bytes


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((EngineOptions, "kv_cache_size", size) for size in ("", "-1MiB", "0", "5 cats", 1.5, 0)),
        *((EngineOptions, "threads", count) for count in (0, -1, True, "2", 2.0, 10**6)),
        (EngineOptions, "max_num_seqs", None),
        (EngineOptions, "max_model_len", 2**31),
        (EngineOptions, "block_size", 24),
        (EngineOptions, "enable_prefix_caching", "false"),
        (ModelOptions, "generation_config", "vllm"),
        (ModelOptions, "served_model_name", " "),
        (ServerOptions, "port", 65536),
        (ServerOptions, "host", ""),
        (ServerOptions, "api_key", ""),
        (ServerOptions, "admin_key", ""),
        (ProcessOptions, "frontends", 0),
        (EngineOptions, "max_queued_requests", 0),
        *((ServerOptions, "shutdown_timeout", each) for each in (-1, True, "5", float("inf"))),
        *(
            (ServerOptions, "allowed_origins", each)
            for each in ("a.com", "https://a.com/path", "https://*.a.com", "[1]", "[", "", 7)
        ),
    ],
)
def test_a_bad_value_is_refused_by_name(kind, name, value):
    with pytest.raises(InvalidOption, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    "given",
    [
        ["https://a.com", "http://[::1]:3000"],
        "HTTPS://A.com:443/, http://[::1]:3000",
        ['["https://a.com", "http://[::1]:3000"]', "https://a.com"],
    ],
)
def test_origins_become_what_a_browser_sends(given):
    origins = ServerOptions(allowed_origins=given).allowed_origins

    assert origins == ("https://a.com", "http://[::1]:3000")


def test_keys_are_never_shown():
    options = ServerOptions(api_key="hush", admin_key="hush-too")
    with pytest.raises(InvalidOption) as refusal:
        ServerOptions(api_key="hush\n")

    assert "hush" not in f"{options!r} {options.public()} {refusal.value}"


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    variables = {
        each.variable for command in COMMANDS.values() for each in command.options.values()
    }

    assert [variable for variable in variables if f"`{variable}`" not in manual] == []
