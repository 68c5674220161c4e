"""The `saltern` command. A subcommand's code is imported only when it runs."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from saltern import __version__
from saltern.contracts.errors import SalternError
from saltern.contracts.option_kinds import (
    Addresses,
    Count,
    Domains,
    Modules,
    Number,
    OneOf,
    Origins,
    Seconds,
    Secret,
    Size,
    Switch,
    Text,
)
from saltern.contracts.option_sets import Option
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
from saltern.launch.commands.bench.workloads import WORKLOADS

_INTERRUPTED = 130  # what a shell reports for SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    # numpy starts this pool on import, and it would take cores from the kernels.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("saltern").setLevel(logging.INFO)

    arguments = vars(build_parser().parse_args(argv))
    try:
        return _run(arguments.pop("command"), arguments)
    except SalternError as error:
        print(f"saltern: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="saltern", description="A fast, exact LLM inference server.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"saltern {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag would make one ambiguous and break its users.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = add_command("serve", "Serve a model over an OpenAI-style HTTP API.")
    _add_model(serve)
    sets = (ServerOptions, ProcessOptions, ModelOptions, EngineOptions, ProxyOptions)
    _add_options(serve, [option for each in sets for option in each.describe()])

    chat = add_command("chat", "Chat in the terminal, with a local model or a running server.")
    chat.add_argument("model", metavar="MODEL", nargs="?", help="a hub id, a folder or a GGUF file")
    _add_options(chat, ChatOptions.describe() + ModelOptions.describe() + EngineOptions.describe())

    batch = add_command("batch", "Run an OpenAI batch file. A rerun continues where it stopped.")
    batch.add_argument("model", metavar="MODEL", help="a hub id, a folder or a GGUF file")
    batch.add_argument("input", metavar="INPUT", help="the requests, as JSON lines")
    batch.add_argument("output", metavar="OUTPUT", help="the results, as JSON lines")
    _add_options(
        batch, BatchOptions.describe() + ModelOptions.describe() + EngineOptions.describe()
    )

    route = add_command("route", "Serve the HTTP API over engines on other machines.")
    route.add_argument(
        "--model",
        help="a hub id, a folder or a GGUF file with the tokenizer (default: the engines' MODEL)",
    )
    http = [each for each in ServerOptions.describe() if each.name != "grpc_port"]
    _add_options(route, RouteOptions.describe() + http + ModelOptions.describe())

    dynamo = add_command("dynamo", "Run an engine as a worker of NVIDIA Dynamo.")
    _add_model(dynamo)
    kept = ("shutdown_timeout", "hang_timeout", "log_format", "log_level")
    own = [
        each for each in ServerOptions.describe() + ProcessOptions.describe() if each.name in kept
    ]
    _add_options(
        dynamo, DynamoOptions.describe() + own + ModelOptions.describe() + EngineOptions.describe()
    )

    bench = add_command("bench", "Time an OpenAI-style server on the standard workloads.")
    _add_bench_arguments(bench)

    doctor = add_command("doctor", "Show what this machine offers, and whether a model fits it.")
    _add_model(doctor)
    revision = [option for option in ModelOptions.describe() if option.name == "revision"]
    _add_options(doctor, revision + EngineOptions.describe())
    return parser


def _run(command: str, arguments: dict[str, Any]) -> int:
    if command == "serve":
        from saltern.launch.commands.serve import serve

        return serve(
            arguments["model"],
            ServerOptions.pick(arguments),
            ProcessOptions.pick(arguments),
            ModelOptions.pick(arguments),
            EngineOptions.pick(arguments).under(ServerOptions.pick(arguments)),
            ProxyOptions.pick(arguments),
        )
    if command == "chat":
        from saltern.launch.commands.chat.command import chat

        return chat(
            arguments["model"],
            ChatOptions.pick(arguments),
            ModelOptions.pick(arguments),
            EngineOptions.pick(arguments),
        )
    if command == "batch":
        from saltern.launch.commands.batch.command import batch

        return batch(
            arguments["model"],
            arguments["input"],
            arguments["output"],
            BatchOptions.pick(arguments),
            ModelOptions.pick(arguments),
            EngineOptions.pick(arguments),
        )
    if command == "route":
        from saltern.launch.commands.route import route

        return route(
            arguments["model"],
            RouteOptions.pick(arguments),
            ServerOptions.pick(arguments),
            ModelOptions.pick(arguments),
        )
    if command == "dynamo":
        from saltern.launch.commands.dynamo import dynamo

        return dynamo(
            arguments["model"],
            DynamoOptions.pick(arguments),
            ServerOptions.pick(arguments),
            ProcessOptions.pick(arguments),
            ModelOptions.pick(arguments),
            EngineOptions.pick(arguments),
        )
    if command == "doctor":
        from saltern.launch.commands.doctor import doctor

        return doctor(
            arguments["model"], ModelOptions.pick(arguments), EngineOptions.pick(arguments)
        )
    from saltern.launch.commands.bench.command import bench

    return bench(**arguments)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default=DEFAULT_MODEL,
        help="a hub id, a folder or a GGUF file (default: %(default)s)",
    )


def _add_options(parser: argparse.ArgumentParser, options: Sequence[Option]) -> None:
    for title in dict.fromkeys(option.group for option in options):
        group = parser.add_argument_group(title)
        for option in options:
            if option.group == title:
                shown = "" if option.default is None else " (default: %(default)s)"
                group.add_argument(
                    option.flag, default=option.default, help=option.help + shown, **_syntax(option)
                )


def _syntax(option: Option) -> dict[str, Any]:
    """How a flag is spelled. Its value is checked later, just as a keyword's is."""
    match option.kind:
        case Count():
            return {"type": int, "metavar": "N"}
        case Seconds():
            return {"type": float, "metavar": "SECONDS"}
        case Number():
            return {"type": float, "metavar": "X"}
        case Origins():
            return {"nargs": "+", "action": "extend", "metavar": "ORIGIN"}
        case Addresses():
            return {"nargs": "+", "action": "extend", "metavar": "HOST:PORT"}
        case Domains():
            return {"nargs": "+", "action": "extend", "metavar": "HOST"}
        case Modules():
            return {"nargs": "+", "action": "extend", "metavar": "NAME=PATH"}
        case Size():
            return {"metavar": "SIZE"}
        case Text():
            return {"metavar": option.name.rpartition("_")[2].upper()}
        case Secret():
            return {"metavar": "KEY"}
        case OneOf(values):
            return {"choices": values}
        case Switch():
            return {"action": argparse.BooleanOptionalAction}


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    parser.add_argument("--model", metavar="NAME", help="default: the first that the server lists")
    parser.add_argument(
        "--workload",
        dest="workloads",
        nargs="+",
        action="extend",
        choices=list(WORKLOADS),
        help="default: all",
    )
    parser.add_argument(
        "--repeat",
        type=int,
        default=2,
        metavar="N",
        help="runs of each workload; the fastest counts (default: %(default)s)",
    )
    parser.add_argument("--api-key", metavar="KEY", help="the server's key")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON lines")
