"""`saltern batch`: checks both files, and loads the model only if a request is left to run."""

import asyncio
import dataclasses
import gc
import logging
import os
import signal
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from types import FrameType

import uvloop

from saltern.contracts.errors import SalternError
from saltern.contracts.options import BatchOptions, EngineOptions, ModelOptions
from saltern.frontends.batch_files.index import Index
from saltern.frontends.batch_files.models import Models
from saltern.frontends.batch_files.output_file import OutputFile
from saltern.frontends.batch_files.results import Results, Tally
from saltern.frontends.batch_files.sending import Sender
from saltern.frontends.batch_files.source import read_lines
from saltern.frontends.served import ServedModel
from saltern.frontends.tasks import running
from saltern.frontends.wording import quote
from saltern.launch.commands.batch.display import Pace, counted, say
from saltern.launch.library.llm import LLM
from saltern.launch.listening.network import occupy_standard_descriptors

_UNFINISHED, _HAS_ERRORS = 1, 3


def batch(
    model: str,
    source: str,
    target: str,
    options: BatchOptions,
    model_options: ModelOptions,
    engine_options: EngineOptions,
) -> int:
    occupy_standard_descriptors()  # or the output could become standard error
    logging.getLogger("saltern.requests").setLevel(logging.WARNING)
    models, stop = Models(model, model_options, engine_options), _Stop()
    keywords = dataclasses.asdict(model_options) | dataclasses.asdict(engine_options)
    try:
        with closing(Index(models)) as index:
            _read(source, target, index)
            with closing(OutputFile(target)) as file:
                results = Results(file, index, models)
                _announce(results, models)
                if index.needs_model():
                    with LLM(model, engine_in_worker_process=True, **keywords) as llm:
                        _run(llm.served, index, results, stop)
                else:
                    results.begin()
                file.sync()
    except sqlite3.OperationalError as error:
        raise SalternError(
            f"Cannot keep a temporary copy of {source}: {error}. Set TMPDIR to a folder with room."
        ) from None
    except KeyboardInterrupt:
        say("Stopped. The same command continues from here.")
        return 128 + stop.number
    return _conclude(results.tally, target, options)


class _Stop:
    """The first Ctrl-C or SIGTERM calls `action`. Later ones would only cut the tidying short."""

    def __init__(self) -> None:
        self.number = 0
        self.action: Callable[[], object] | None = None  # else it raises KeyboardInterrupt
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number = number
            if self.action is None:
                raise KeyboardInterrupt
            self.action()


def _read(source: str, target: str, index: Index) -> None:
    piped = source == "-"
    name = "standard input" if piped else source
    try:
        with open(0 if piped else source, "rb", closefd=not piped) as stream:
            with suppress(OSError):  # opening the output reports it
                if os.path.samestat(os.fstat(stream.fileno()), os.stat(target)):  # noqa: PTH116
                    raise SalternError(f"INPUT and OUTPUT are the same file, {target}.")
            index.fill(read_lines(stream, name))
    except OSError as error:
        raise SalternError(f"Cannot read {name}: {error.strerror}.") from None


def _announce(results: Results, models: Models) -> None:
    tally = results.tally
    if tally.done == tally.total:
        return
    if tally.earlier:
        say(f"Continuing: {tally.earlier:,} of {counted(tally.total, 'line')} were done before.")
    if results.outdated:
        say(f"Trying again what had failed: {counted(results.outdated, 'error line')} will go.")
    if models.replaced:
        names = ", ".join(map(quote, models.replaced))
        say(f"The input names other models ({names}). {models.name} answers in their place.")


def _run(model: ServedModel, index: Index, results: Results, stop: _Stop) -> None:
    if others := results.other_fingerprints(model):
        say(
            "Warning: the weights, an adapter or the arithmetic have changed since the results "
            f"with the system_fingerprint {', '.join(others)}. The output will mix old and new."
        )
    results.begin()
    pace = Pace(model, results.tally)
    sender = Sender(model, index, results)
    gc.freeze()  # what exists now lives for good: spare the collector from walking it

    async def send() -> None:
        async with running([sender.run(), pace.show()]) as (sending, _):
            loop = asyncio.get_running_loop()
            stop.action = lambda: loop.call_soon_threadsafe(sending.cancel)
            try:
                await sending
            finally:
                stop.action = None

    try:
        uvloop.run(send())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except SalternError as error:
        raise SalternError(f"{error} The same command continues from here.") from None
    finally:
        say(pace.summary())


def _conclude(tally: Tally, target: str, options: BatchOptions) -> int:
    results = counted(tally.done - tally.errors, "result")
    idle = ""
    if tally.earlier == tally.total:
        idle = "Nothing was left to run. " if tally.total else "The input is empty. "
    say(f"{idle}{target} has {results} and {counted(tally.errors, 'error')}.")
    if tally.first_error is not None:
        say(f"The first error is at {tally.first_error[1]}")
    if tally.to_retry:
        say(f"{counted(tally.to_retry, 'error')} may pass. The same command tries those again.")
        return _UNFINISHED
    return _HAS_ERRORS if tally.errors and options.fail_on_error else 0
