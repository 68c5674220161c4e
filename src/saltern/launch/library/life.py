"""The part of `LLM` that starts an engine, tells of it, and stops it."""

import atexit
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from saltern.contracts.client import EngineClient, Health
from saltern.contracts.encoding import EncodeLimits
from saltern.contracts.errors import SHUT_DOWN, EngineError, InvalidOption
from saltern.frontends.served import ServedModel
from saltern.launch.library.blocking import run_blocking
from saltern.launch.library.hosting import attach_info, in_anothers_worker
from saltern.launch.library.keywords import host
from saltern.launch.processes.tenants import publish_tenants


class Life:
    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        engine_in_worker_process: bool | None = None,
        attach_to: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if attach_to is None:
            self._hosted = host(model, engine_in_worker_process, options)
        elif options or model is not None or engine_in_worker_process is not None:
            raise InvalidOption("attach_to takes no model and no options: its engine has them.")
        else:
            self._hosted = in_anothers_worker(attach_to)
        self._lock = threading.RLock()
        self._fatal_error: BaseException | None = None
        self._shutdown_started = False
        # Not when this object is collected: its engine may live on in a ServerContext.
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def engine(self) -> EngineClient:
        return self.served.engine

    @property
    def served(self) -> ServedModel:
        """What a `ServerContext` takes, to serve this model over HTTP."""
        return self._hosted.served

    @property
    def url(self) -> str | None:
        """Where it serves HTTP, if it was given a `port`."""
        return None if self._hosted.ports is None else self._hosted.ports.url

    @property
    def grpc_port(self) -> int | None:
        return None if self._hosted.ports is None else self._hosted.ports.options.grpc_port

    @property
    def hf_model_dir(self) -> Path:
        return self._hosted.checkpoint.folder

    @property
    def hf_model_config(self) -> Mapping[str, Any]:
        """The contents of config.json, or a GGUF file's metadata in the same terms."""
        return self._hosted.checkpoint.config

    @property
    def encode_limits(self) -> EncodeLimits | None:
        """What one step of an encoder holds. A model that generates has no such limits."""
        return self.served.info.encode_limits

    @property
    def engine_in_worker_process(self) -> bool:
        return self._hosted.directory is not None

    @property
    def multi_frontend_ipc_dir(self) -> str | None:
        """The private directory of the engine's worker, while there is one."""
        directory = self._hosted.directory
        if directory is None or self._shutdown_started or self.fatal_error is not None:
            return None
        return str(directory.path)

    @property
    def shutdown_started(self) -> bool:
        return self._shutdown_started

    @property
    def fatal_error(self) -> BaseException | None:
        """The first error that stopped the engine for good, if one has."""
        with self._lock:
            facts = self.served.monitor.processes()
            if self._fatal_error is None and not self._shutdown_started and facts.phase == "fatal":
                self._fatal_error = EngineError(facts.detail)
            return self._fatal_error

    def record_fatal_error(self, error: BaseException) -> None:
        """Stop the engine, failing open and later calls. Only the first error is kept."""
        with self._lock:
            if self.fatal_error is not None:
                return
            self._fatal_error = error
        self._hosted.stop(_why_stopped(error))

    def multi_frontend_attach_info(self) -> dict[str, str]:
        """For `LLM(attach_to=...)` in another process of this user. It can be sent as JSON."""
        if self._hosted.directory is None:
            raise InvalidOption(
                "There is nothing to attach to: this engine has no worker process. "
                "Start it with LLM(..., engine_in_worker_process=True)."
            )
        if self.multi_frontend_ipc_dir is None:
            raise InvalidOption("There is nothing to attach to: the engine has stopped.")
        return attach_info(self._hosted.directory)

    def reload_tenants(self) -> None:
        """What SIGHUP does to `saltern serve`. After an error, the old tenants stay in force."""
        self._check_open()
        ports, directory = self._hosted.ports, self._hosted.directory
        if ports is None or directory is None or ports.options.tenants is None:
            raise InvalidOption("There is no tenants file: start with LLM(port=..., tenants=...).")
        with self._lock:
            publish_tenants(ports.options, directory)

    def health(self) -> Health:
        """What /health answers. It never waits for the engine."""
        return run_blocking(self.served.health())

    def health_generate(self) -> Health:
        """What /health_generate answers, after running a token."""
        return run_blocking(self.served.health(generate=True))

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open and later calls raise `EngineError`.

        Requests that came over a port get `shutdown_timeout` to finish.
        """
        with self._lock:
            error = self.fatal_error
            self._shutdown_started = True
        self._hosted.stop(_why_stopped(error))
        self._hosted.wait()
        self.served.reader.close()
        atexit.unregister(self.shutdown)

    def _check_open(self) -> None:
        error = self.fatal_error
        if error is not None or self._shutdown_started:
            raise EngineError(_why_stopped(error)) from error

    def _check_generator(self) -> None:
        self._check_open()
        self.served.info.require("generator")


def _why_stopped(error: BaseException | None) -> str:
    if error is None:
        return SHUT_DOWN
    if isinstance(error, EngineError):
        return str(error)
    return f"The engine was stopped by a fatal error: {type(error).__name__}: {error}"
