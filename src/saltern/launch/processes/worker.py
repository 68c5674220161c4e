"""The engine's process."""

import dataclasses
import gc
import signal
import socket
from pathlib import Path

import msgspec

from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import ModelError
from saltern.contracts.options import EngineOptions
from saltern.contracts.state.board import Board
from saltern.engine.stepped import Stepped
from saltern.engine.thread import EngineThread
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.vocabulary import Vocabulary
from saltern.launch.assembly.manifest import Manifest, read_facts, write_facts
from saltern.launch.assembly.publishing import Publishing
from saltern.launch.assembly.wiring import load_engine
from saltern.launch.processes.directory import Directory
from saltern.launch.processes.parent import Parent, unwinding_on_sigterm
from saltern.transport.unix.server import EngineServer

_FLUSH_S = 1.5  # the supervisor kills what is left after 2 s


def main(parent: Parent) -> int:
    settings = parent.settings
    directory = Directory(Path(settings["directory"]))
    options = EngineOptions(**settings["engine_options"])
    with unwinding_on_sigterm(), parent.reporting_errors():
        manifest = read_facts(directory.manifest, Manifest)
        restarted = directory.engine_info.exists()
        first = read_facts(directory.engine_info, EngineInfo) if restarted else None
        if first is not None:  # decode engines know it by that port
            options = dataclasses.replace(options, kv_transfer_endpoint=first.kv_transfer_endpoint)
        publishing = Publishing(options, first)
        board = Board(directory.board)
        engine, info, editions = load_engine(
            manifest,
            open_checkpoint(Path(manifest.source)),
            msgspec.msgpack.decode(directory.vocabulary.read_bytes(), type=Vocabulary),
            options,
            parent.progress,
            hang_timeout_s=settings["hang_timeout_s"],
            home=lambda: directory.path,
            board=board,
        )
        info = publishing.noted_in(info)
        if first is not None:
            editions.keep_only(board.standing.edition)  # the last engine may have been updating
            expected = board.standing.fingerprint if board.standing.edition else first.fingerprint
            _check_unchanged(dataclasses.replace(first, fingerprint=expected), info, manifest)
        else:
            write_facts(directory.engine_info, info)
    gc.freeze()  # what exists now lives for good: spare the collector from walking it
    thread = EngineThread(
        engine, max_queued_requests=options.max_queued_requests, editions=editions
    )
    publishing.start(thread, directory.batch_count)
    if options.kv_disk is not None:
        signal.signal(signal.SIGTERM, lambda *_: _flush_and_end(engine))
    parent.send(ready=True)  # first, or a request's crash could pass for a failure to load
    EngineServer(thread, info, socket.socket(fileno=settings["listener"]))
    thread.wait()
    return 1  # only a failure ends that thread


def _flush_and_end(engine: Stepped) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    engine.flush_disk(_FLUSH_S)
    signal.raise_signal(signal.SIGTERM)


def _check_unchanged(first: EngineInfo, info: EngineInfo, manifest: Manifest) -> None:
    """Open requests must continue with the same bits, and were checked against the same limits."""
    before, now = dataclasses.asdict(first), dataclasses.asdict(info)
    for name in ("fingerprint", "vocab_size", "max_model_len"):
        if before[name] != now[name]:
            raise ModelError(
                f"{manifest.source} no longer loads as it did: "
                f"its {name} was {before[name]}, and is now {now[name]}."
            )
