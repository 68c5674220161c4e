"""Follows one page's examples in order, as a reader would, in the working folder."""

import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

from saltern.contracts.options import DEFAULT_MODEL
from saltern.frontends.callers.tenants_file import TenantsFile
from saltern.launch.cli.reading import find_command, read_command
from tests.manual import shell
from tests.manual.exceptions import COVERED, EXCERPTS, NOT_RUN, OTHER_PROGRAMS
from tests.manual.pages import ROOT, Block
from tests.manual.stage import Stage

_EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
_NOT_CODE = ("", "console", "json", "mermaid", "text", "toml", "yaml")
_HARMLESS = ("cat", "echo", "head", "printf")
_ADDRESS = re.compile(r"(?<=://)[^/\s'\"]+|\b(?:localhost|\d+(?:\.\d+){3}):\d+")
# Whatever host an example names, curl can reach only the test's own server.
_PRELUDE = """
saltern() { "$PYTHON" -m saltern "$@"; }
curl() { command curl -sS --fail-with-body --noproxy '*' --connect-to "::$SERVER" "$@"; }
"""


class Reader:
    def __init__(self, stage: Stage, folder: Path) -> None:
        self._stage, self._folder = stage, folder
        self._model = DEFAULT_MODEL  # of the page's latest `saltern serve`
        self._variables: dict[str, str] = {}
        self._names: dict[str, object] = {}
        stage.furnish(folder)

    def follow(self, block: Block) -> None:
        place = block.page, block.heading
        code = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", DEFAULT_MODEL, block.code)
        code = re.sub(r'(?<=["=])(?=/(adapters|models)/)', str(self._folder), code)
        if block.language == "sh":
            subprocess.run(["sh", "-n"], input=code, text=True, check=True)
            for command in shell.commands(code):
                self._shell(command, covered=place in COVERED)
        elif block.language == "python":
            compile(code, block.page, "exec")
            if place in EXCERPTS:
                assert code in (ROOT / EXCERPTS[place]).read_text(), "the source has changed"
            elif place not in COVERED and place not in NOT_RUN:
                self._python(code, block.page)
        else:
            assert block.language in _NOT_CODE, f"mark code as sh or python, not {block.language}"
            if named := re.match(r"# ([\w-]+\.\w+)\n", code):
                (self._folder / named[1]).write_text(code)

    def _python(self, code: str, page: str) -> None:
        for model in re.findall(r'LLM\(\s*"([^"]+)"', code):
            assert self._stage.provide(model, self._folder), f"{model} has no stand-in"
        exec(compile(self._redirected(code), page, "exec"), self._names)

    def _shell(self, command: str, *, covered: bool) -> None:
        calls = shell.calls(command, self._variables)
        runnable = [self._check(call, covered=covered) for call in calls]
        if all(runnable) and not covered:
            assert "$(" not in command and "`" not in command, "it would start an unchecked program"
            self._run(command)

    def _check(self, call: shell.Call, *, covered: bool) -> bool:
        """Check what can be known without running it, and say whether it can run here."""
        match call.words:
            case []:
                self._variables |= call.variables
            case ["./run", "test", *words] | ["pytest", *words]:
                missing = [w for w in words if w.startswith("tests") and not (ROOT / w).exists()]
                assert not missing, f"there is no {missing}"
            case ["./run", "setup", *extras]:
                assert set(extras) <= set(_EXTRAS), f"not all of {extras} are extras"
            case ["saltern" | "./run", *words]:
                return self._check_saltern(words, call) and call.words[0] == "saltern"
            case ["pip", *words]:
                _check_pip(words)
            case ["python" | "python3" | ".venv/bin/python", "-m", module, *words] if not covered:
                _check_module(module, words)
            case [program, *_] if program == "curl" or program in _HARMLESS:
                return True
            case [program, *_] if program.startswith(".ci/"):
                assert os.access(ROOT / program, os.X_OK), f"there is no {program}"
            case [program, *_]:
                assert covered or program in OTHER_PROGRAMS, f"nothing checks {program}"
        return False

    def _check_saltern(self, words: list[str], call: shell.Call) -> bool:
        if words[-1] in ("--help", "--help-all", "--version"):
            assert len(words) == 1 or find_command(words[0])
            return True
        settings, warnings = read_command(words, self._variables | call.variables)
        assert not warnings, warnings
        name = settings.command.name
        if name == "chat" and settings.get("url"):
            return call.piped and settings.get("url") in shlex.join(words)
        if name not in ("serve", "doctor", "batch", "chat"):
            return False
        model = settings.get("model") or DEFAULT_MODEL
        if name == "serve":
            self._model = model
            if tenants := settings.get("tenants"):
                TenantsFile(tenants, api_key=None, admin_key=settings.get("admin_key"))
            return False
        if settings.get("device") == "cuda" or (name == "chat" and not call.piped):
            return False
        return self._stage.provide(model, self._folder)

    def _redirected(self, code: str) -> str:
        for address in set(_ADDRESS.findall(code)):
            assert address in ("127.0.0.1:8000", "127.0.0.1:9001"), f"{address} is not ours to dial"
            code = code.replace(address, self._addresses()[address])
        return code

    def _addresses(self) -> dict[str, str]:
        known = self._stage.provide(self._model, self._folder)
        return self._stage.addresses(self._model if known else DEFAULT_MODEL)

    def _run(self, command: str) -> None:
        script = self._redirected(command)
        server = self._addresses()["127.0.0.1:8000"] if "curl" in command else ""
        env = os.environ | self._variables | {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", _PRELUDE + script],
            env=env | {"PYTHON": sys.executable, "SERVER": server},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            if "/stream" in command:  # it never ends
                first = process.stdout.readline()
                os.killpg(process.pid, signal.SIGKILL)
                assert first.startswith(("data:", "id:", ":")), command + first
            else:
                output = process.communicate(timeout=120)[0]
                assert process.returncode == 0, command + output


def _check_pip(words: list[str]) -> None:
    for word in words:
        assert not re.match(r"saltern(\[.*\])?$", word), "saltern is not on PyPI"
        if ours := re.search(r"(?:^\.|saltern|\.whl)\[(.*?)\]", word):
            assert set(ours[1].split(",")) <= set(_EXTRAS), f"{word} names an unknown extra"


def _check_module(module: str, words: list[str]) -> None:
    """The benchmarks and the tests' tools take minutes, so only their names are checked."""
    spec = importlib.util.find_spec(module)
    assert spec, f"there is no module {module}"
    if module.startswith(("benchmarks.", "tests.")):
        source = "".join(path.read_text() for path in ROOT.glob(f"{module.split('.')[0]}/**/*.py"))
        unknown = [word for word in words if word.startswith("--") and f'"{word}"' not in source]
        assert not unknown, f"{module} has no {unknown}"
