"""The command line: its help, its suggestions, and other servers' flags."""

import os
import re
import shlex

import pytest

from saltern import InvalidOption, __version__
from saltern.launch.cli.help import command_help, overview
from saltern.launch.cli.reading import read_command
from saltern.launch.options.commands import COMMANDS
from saltern.launch.options.peers import ALIASES, OTHER
from tests.launch.commands import saltern


def read(line):
    return dict(read_command(shlex.split(line), {})[0].values)


def refusal(line):
    with pytest.raises(InvalidOption) as raised:
        read(line)
    return str(raised.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--model m -tp 1 --dtype auto --max-model-len 32K --kv-cache-memory-bytes 4G "
            "--enable-auto-tool-choice --no-trust-remote-code --generation-config vllm -asc 2 "
            """--allowed-origins '["https://a.com"]'""",
            "m --max-model-len 32768 --kv-cache-size 4GiB --generation-config none --frontends 2 "
            "--allowed-origins https://a.com",
        ),
        (
            "--backend pytorch m --max_batch_size 8 --max_num_tokens 512 --max_seq_len 99 "
            "--tp_size 1 --served_model_name x --server_role CONTEXT --no-telemetry",
            "m --backend torch --max-num-seqs 8 --max-num-batched-tokens 512 --max-model-len 99 "
            "--served-model-name x --role prefill",
        ),
        (
            "api_server m --server-name ::1 --server-port 1 --tp 1 --session-len 99 --role Hybrid "
            "--log-level WARNING --adapters a=/a b=/b --allow-terminate-by-client --api-keys k",
            "m --host ::1 --port 1 --max-model-len 99 --role aggregated --log-level warning "
            "--lora-modules a=/a b=/b --allow-terminate --api-key k",
        ),
        (
            "-m m.gguf -c 0 -t -1 -np 4 -a x --jinja -fa auto --no-cache-prompt",
            "m.gguf --max-model-len auto --threads auto --max-num-seqs 4 --served-model-name x "
            "--no-enable-prefix-caching",
        ),
    ],
    ids=["vLLM", "TensorRT-LLM", "LMDeploy", "llama.cpp"],
)
def test_another_servers_command_line_means_the_same(theirs, ours):
    assert read(f"serve {theirs}") == read(f"serve {ours}")


def test_every_answered_flag_is_refused_unless_it_asks_for_what_happens_anyway():
    for other in OTHER:
        for flag in (each for _, flags in other.by_peer() for each in flags if each[0] == "-"):
            assert other.answer in refusal(f"serve {flag}=7")
            for value in other.accepted:
                assert read(f"serve {flag}={value}") == {}


def test_aliases_and_answers_name_real_options():
    options = [each for command in COMMANDS.values() for each in command.options.values()]
    flags = {each.flag for each in options} | {"--no-enable-prefix-caching"}

    assert {*ALIASES.values()} <= {each.name for each in options}
    assert {flag for each in OTHER for flag in re.findall(r"--[\w-]+", each.answer)} <= flags


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("srve", "Did you mean `saltern serve`?"),
        ("run-batch", "Did you mean `saltern batch`?"),
        ("a/b", "Did you mean `saltern serve a/b`?"),
        ("--verison", "Did you mean --version?"),
        ("--api-key=hush serve", "Options follow a command"),
        ("serve --max-modle-len 1", "Did you mean --max-model-len?"),
        ("serve --quant int8", "Did you mean --quantization?"),
        ("serve -port 1", "Did you mean --port?"),
        ("serve --no-enable-prefix-cache", "Did you mean --no-enable-prefix-caching?"),
        ("serve --tensor-paralel-size 2", "one device"),
        ("serve --speculative-config.method ngram", "no draft models"),
        ("serve --device cdua", "Did you mean cuda?"),
        ("bench URL --workload n8 singel", "Did you mean single?"),
        ("serve --zzz", "--zzz is not an option. `saltern serve --help`"),
        ("doctor --port 1", "`saltern serve` or `saltern route`"),
        ("serve --session-len x", "--session-len (--max-model-len) must be"),
        ("serve -c 1 --max-model-len 2", "sets the same option as -c"),
        ("serve --port", "--port needs a value"),
        ("serve --apikey hush", "Did you mean --api-key?"),
        ("serve --api-kye=hush", "Did you mean --api-key?"),
        ("serve --api-key -hush", "write --api-key=VALUE"),
        ("serve '--api-key hush'", "must be two words"),
        ("serve --api-key:hush", "must be two words"),
        ("'serve a/b --api-key hush'", "must be separate words"),
        ("'--api-key hush' serve", "Options follow a command"),
        ("SALTERN_API_KEY=hush serve", "SALTERN_API_KEY is not a command"),
        ("serve 'm --api-key hush'", "MODEL (--model) has a key's option run into"),
        ("serve '--served-model-name=a --admin-key=hush'", "run into"),
        ("serve \N{EM DASH}api-key=hush", "run into"),
        ("serve --allowed-origins * ' --api-key=hush'", "run into"),
        ("serve --apikey -hush", "Did you mean --api-key?"),
        ("serve --hf-token -hush", "HF_TOKEN"),
        ("serve m --api-key hush hush2", "too many arguments"),
        ("serve m --api-keys hush hush2", "--tenants"),
        ("serve --hf-token hush", "HF_TOKEN"),
        ("chat --api-key hush", "without --url"),
        ("batch m in", "required: OUTPUT"),
    ],
)
def test_a_mistake_is_answered_and_shows_no_key(line, told):
    assert told in refusal(line)
    assert "hush" not in refusal(line)


def test_arguments_may_stand_anywhere_or_be_flags():
    expected = {"model": "m", "input": "in", "output": "-out", "threads": 1}

    assert read("batch m --threads 2 in --threads 1 -- -out") == expected
    assert read("batch -i in -o=-out --model m -t 1") == expected


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("serve --max-model-len 32_768", 32768),
        ("serve --api-key -123", "-123"),
        ("serve --api-key=-h", "-h"),
        ("serve --chat-template '-x=1 {{ y }}'", "-x=1 {{ y }}"),
        ("chat --system 'Explain --api-key KEY.'", "Explain --api-key KEY."),
        ("serve 'my api-key model'", "my api-key model"),
    ],
)
def test_an_odd_value_is_taken_as_written(line, value):
    assert list(read(line).values()) == [value]


def test_the_version_is_shown_whatever_follows():
    assert saltern("--version", "serve").stdout == f"saltern {__version__}\n"


def test_every_fault_is_reported_at_once():
    flags = ["--gpu-memory-utilization=0.9", "--trust-remote-code", "--prot\x1b[2J", "-q=awq"]
    result = saltern("serve", *flags, env=os.environ | {"SALTERN_THREADS": "0"})
    named = [line.split()[2] for line in result.stderr.splitlines()]

    assert result.returncode == 2
    assert named == [
        "--gpu-memory-utilization",
        flags[1],
        r"--prot\x1b[2J",
        "-q",
        "SALTERN_THREADS",
    ]


def test_a_failure_after_the_start_names_its_source_and_a_warning_keeps_the_logs_format():
    variables = {"SSL_KEYFILE": "k.pem", "PORT": "0", "PROT": "1"}
    environment = os.environ | {f"SALTERN_{name}": value for name, value in variables.items()}
    warning, error = saltern("serve", env=environment).stderr.splitlines()

    assert re.fullmatch(r"\S+Z WARNING SALTERN_PROT .* Did you mean SALTERN_PORT\?", warning)
    assert error.endswith("needs --ssl-certfile. (--ssl-keyfile is from SALTERN_SSL_KEYFILE)")


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_help_fits_the_terminal_and_names_every_flag(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    texts = [overview()]
    for command in COMMANDS.values():
        for everything in (False, True):
            texts.append(command_help(command, everything=everything))
            names = command.options.keys() - command.arguments
            assert [name for name in names if name.replace("_", "-") not in texts[-1]] == []

    assert max(len(line) for text in texts for line in text.splitlines()) < columns


def test_the_examples_in_the_help_are_understood(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saltern.toml").touch()
    for command in COMMANDS.values():
        for example in command.examples:
            words = example.partition("saltern ")[2].split()
            assert read_command(words, {})[0].command is command
        assert {*command.everyday} <= command.options.keys()


@pytest.mark.parametrize("words", [[], ["help", "chat"], ["batch", "--help-all"], ["serve", "-h"]])
def test_help_is_light_and_survives_a_broken_environment(words):
    variables = {"PYTHONPROFILEIMPORTTIME": "1", "SALTERN_CONFIG": "absent.toml"}
    result = saltern(*words, env=os.environ | variables)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    heavy = {"asyncio", "fastapi", "jinja2", "msgspec", "numpy", "rich", "tokenizers", "yaml"}

    assert (result.returncode, result.stdout[:14]) == (0, "usage: saltern")
    assert "saltern.launch.cli" in imported
    assert imported & {*heavy, "importlib.metadata"} == set()
