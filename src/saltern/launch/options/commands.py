"""The table of commands: what each takes, and the function that it calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from saltern.contracts.option_kinds import Location, Text
from saltern.contracts.option_sets import Option, Options
from saltern.contracts.options import (
    DEFAULT_MODEL,
    BatchOptions,
    ChatOptions,
    DynamoOptions,
    EngineOptions,
    ModelOptions,
    ProcessOptions,
    ProxyOptions,
    RouteOptions,
    ServerOptions,
)
from saltern.launch.commands.bench.options import BenchOptions

CONFIG = Option("config", None, Location(), "Config", "a TOML or YAML file of options")

_SOURCE = "a hub id, a folder or a GGUF file"
_MODEL = Option("model", DEFAULT_MODEL, Location("MODEL", or_text=True), "Model", _SOURCE)


@dataclass(frozen=True, kw_only=True)
class Command:
    name: str
    summary: str
    function: str  # under saltern.launch.commands, and imported only when it runs
    parameters: tuple[Option | type[Options], ...]  # the function's, in order
    without: frozenset[str] = frozenset()  # options of those sets that it does not take
    arguments: tuple[str, ...] = ("model",)  # options that may be given by position
    required: tuple[str, ...] = ()
    everyday: tuple[str, ...] = ()  # what `--help` explains; if none is named, it explains all
    examples: tuple[str, ...]

    @cached_property
    def options(self) -> Mapping[str, Option]:
        found = [
            option
            for each in (*self.parameters, CONFIG)
            for option in ([each] if isinstance(each, Option) else each.describe())
        ]
        return {option.name: option for option in found if option.name not in self.without}


def names_in(*sets: type[Options]) -> frozenset[str]:
    return frozenset(option.name for each in sets for option in each.describe())


def _model(help: str) -> Option:
    return replace(_MODEL, default=None, help=help)


_TABLE = (
    Command(
        name="serve",
        summary="Serve a model over an OpenAI-style HTTP API, with a console at /.",
        function="serve.serve",
        parameters=(
            _MODEL,
            ServerOptions,
            ProcessOptions,
            ModelOptions,
            EngineOptions,
            ProxyOptions,
        ),
        everyday=("host", "port", "api_key", "served_model_name", "max_model_len", "quantization"),
        examples=(
            "saltern serve",
            "saltern serve Qwen/Qwen3-0.6B --quantization int8",
            "saltern serve --config saltern.toml",
        ),
    ),
    Command(
        name="chat",
        summary="Chat in the terminal, with a local model or a running server.",
        function="chat.command.chat",
        parameters=(
            _model(f"{_SOURCE}, or its name at --url (default: that of serve, or the server's)"),
            ChatOptions,
            ModelOptions,
            EngineOptions,
        ),
        everyday=(*names_in(ChatOptions), "quantization"),
        examples=(
            "saltern chat",
            "saltern chat --url http://127.0.0.1:8000",
            "echo 'Name a river.' | saltern chat",
        ),
    ),
    Command(
        name="batch",
        summary="Run an OpenAI batch file. A rerun continues where it stopped.",
        function="batch.command.batch",
        parameters=(
            _model(_SOURCE),
            Option("input", None, Location("INPUT"), "Files", "the requests, as JSON lines"),
            Option("output", None, Location("OUTPUT"), "Files", "the results, as JSON lines"),
            BatchOptions,
            ModelOptions,
            EngineOptions,
        ),
        arguments=("model", "input", "output"),
        required=("model", "input", "output"),
        everyday=(*names_in(BatchOptions), "served_model_name", "quantization", "max_num_seqs"),
        examples=("saltern batch Qwen/Qwen3-0.6B in.jsonl out.jsonl",),
    ),
    Command(
        name="doctor",
        summary="Show what this machine offers, and whether a model fits it.",
        function="doctor.doctor",
        parameters=(_MODEL, ModelOptions, EngineOptions),
        without=names_in(ModelOptions) - {"revision"},
        everyday=("device", "quantization", "max_model_len", "kv_cache_size"),
        examples=("saltern doctor", "saltern doctor Qwen/Qwen3-0.6B --max-model-len 8192"),
    ),
    Command(
        name="bench",
        summary="Time any OpenAI-style server on the standard workloads.",
        function="bench.command.bench",
        parameters=(
            Option("url", None, Text("URL"), "Server", "the server, with or without its /v1"),
            BenchOptions,
        ),
        arguments=("url",),
        required=("url",),
        examples=("saltern bench http://127.0.0.1:8000",),
    ),
    Command(
        name="route",
        summary="Serve the HTTP API over engines on other machines.",
        function="route.route",
        parameters=(
            _model(f"{_SOURCE} with the tokenizer (default: the first engine's MODEL)"),
            RouteOptions,
            ServerOptions,
            ModelOptions,
        ),
        without=frozenset({"grpc_port"}),
        arguments=(),
        everyday=("model", "engine", "prefill", "host", "port", "api_key", "admin_key"),
        examples=("saltern route --engine one:50051 two:50051",),
    ),
    Command(
        name="dynamo",
        summary="Run an engine as a worker of NVIDIA Dynamo.",
        function="dynamo.dynamo",
        parameters=(
            _MODEL,
            DynamoOptions,
            ServerOptions,
            ProcessOptions,
            ModelOptions,
            EngineOptions,
        ),
        without=names_in(ServerOptions, ProcessOptions)
        - {"shutdown_timeout", "hang_timeout", "log_format", "log_level"},
        everyday=(*names_in(DynamoOptions), "role", "served_model_name"),
        examples=("saltern dynamo Qwen/Qwen3-0.6B --discovery-backend file",),
    ),
)

COMMANDS: Mapping[str, Command] = MappingProxyType({each.name: each for each in _TABLE})
