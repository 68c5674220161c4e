"""The part of `LLM` that does what operators' routes do."""

import os
import time
from typing import Any

import msgspec

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.option_kinds import Seconds
from saltern.frontends import discovery
from saltern.frontends.adapters import Adapters
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.kv_json import event_json
from saltern.frontends.served import ServedModel
from saltern.launch.library.blocking import run_blocking
from saltern.launch.library.governor import ResourceGovernor
from saltern.launch.library.life import Life


class Controls(Life):
    @property
    def adapters(self) -> dict[str, str]:
        """The loaded LoRA adapters by name, each with the folder that it came from."""
        return {each.adapter.name: each.path for each in Adapters(self.served).listing}

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, inplace: bool = False
    ) -> None:
        """Load a PEFT adapter's folder, for `adapter=name`. `inplace` may replace one."""
        self._check_generator()
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        run_blocking(Adapters(self.served).load(name, path, inplace=inplace))

    def unload_adapter(self, name: str) -> None:
        """Open calls finish with it."""
        self._check_generator()
        run_blocking(Adapters(self.served).unload(name))

    @property
    def resource_governor(self) -> ResourceGovernor:
        return ResourceGovernor(self._with_cache())

    def get_kv_cache_capacity(self) -> dict[str, int]:
        """The size of the cache in memory, under TensorRT-LLM's names."""
        load = run_blocking(self._with_cache().engine.load())
        blocks, size = load.total_kv_blocks, load.kv_block_size
        return {"maxNumBlocks": blocks, "tokensPerBlock": size, "maxNumTokens": blocks * size}

    def get_kv_cache_load(self) -> dict[str, Any]:
        """The blocks that live requests hold, under TensorRT-LLM's names. It never waits."""
        load = run_blocking(self._with_cache().engine.load())
        totals = {
            "timestampUnixNanos": time.time_ns(),
            "usedKvBlocks": load.used_kv_blocks,
            "totalKvBlocks": load.total_kv_blocks,
        }
        rank = {"rank": 0, **totals, "runningRequests": load.running_requests}
        return {**totals, "ranks": [rank]}

    def get_openengine_discovery(self) -> dict[str, Any]:
        """What gRPC's clients learn of an engine, as plain values under OpenEngine's names."""
        served = self._with_cache()
        return {
            "server": discovery.server_facts(served),
            "model": discovery.model_facts(served, str(self.hf_model_dir)),
            "kv_event_sources": discovery.event_sources(served.info),
        }

    def get_kv_cache_events(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """The cache's events since the last call. If there are none, wait `timeout` seconds."""
        self._check_generator()
        try:
            wait_s = 0.0 if timeout is None else Seconds(0).check(timeout)
        except ValueError as error:
            raise InvalidRequest(f"timeout {error}", param="timeout") from None
        events = run_blocking(CacheControl(self.served).take_events(wait_s))
        return [msgspec.to_builtins(event_json(each, self.served.info)) for each in events]

    def _with_cache(self) -> ServedModel:
        self.served.info.require("generator", "transcriber")
        return self.served
