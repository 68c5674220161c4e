"""Choosing, loading and unloading a model's LoRA adapters, for the Python API and every route."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saltern.contracts.adapters import (
    Adapter,
    Listed,
    Listing,
    LoadAdapter,
    UnloadAdapter,
    check_source,
    find,
    not_loaded,
)
from saltern.contracts.client import KIND_NAMES
from saltern.contracts.errors import AdapterClash, AdaptersOff, InvalidRequest
from saltern.frontends.served import ServedModel


class Adapters:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    @property
    def listing(self) -> Listing:
        """A router may serve its model under a name that an engine has given to an adapter."""
        listing = self._model.monitor.standing.adapters
        return tuple(each for each in listing if each.adapter.name != self._model.name)

    def named(self, name: str | None) -> Adapter | None:
        """None for the model itself, or for a name that is not loaded."""
        listed = None if name is None else find(self.listing, name)
        return None if listed is None else listed.adapter

    def require(self, param: str | None = None) -> None:
        info = self._model.info
        if not info.max_adapters:
            raise AdaptersOff(
                "LoRA adapters need a text generation model on saltern's native backend, but this "
                f"is {KIND_NAMES[info.kind]} on the backend {info.backend!a}",
                param=param,
            )

    def chosen(self, name: str | None, param: str) -> Adapter | None:
        """The adapter that has this name now, for a caller that computes nothing with it."""
        with self.held(name, param) as adapter:
            return adapter

    @contextmanager
    def held(self, name: str | None, param: str = "model") -> Iterator[Adapter | None]:
        """The adapter that has this name now. The engine keeps it for as long as it is held."""
        if name is None:
            yield None
            return
        self.require(param)
        while (adapter := self.named(name)) is not None:
            with self._model.monitor.holds.adapter(adapter):
                if adapter == self.named(name):  # or the engine may have missed us
                    yield adapter
                    return
        raise not_loaded(name, param)

    async def load(self, name: str, path: str, *, inplace: bool = False) -> Listed:
        """By vLLM's rule, a name that is in use is refused unless it is to be replaced."""
        check_source(name, path)
        if not inplace and self.named(name) is not None:
            raise AdapterClash(
                f"the adapter {name!a} is loaded already. Unload it, or set load_inplace",
                param="lora_name",
            )
        self.require()
        path = str(Path.home() / path[2:] if path.startswith("~/") else Path(path).absolute())
        listed, _ = await self._model.control.call(LoadAdapter(name, path, inplace=inplace))
        return listed

    async def load_as(self, name: str, path: str, number: int) -> tuple[Listed, bool]:
        """By OpenEngine's rule. It also tells whether just this adapter was loaded already."""
        self.require()
        check_source(name, path)
        if number < 1:
            raise InvalidRequest(f"lora_id must be positive, got {number}", param="lora_id")
        if not Path(path).is_absolute():
            raise InvalidRequest(f"lora_path must be absolute, got {path!a}", param="lora_path")
        return await self._model.control.call(LoadAdapter(name, path, number))

    async def unload(self, name: str) -> Listed:
        self.require()
        if (listed := find(self.listing, name)) is None:
            raise not_loaded(name, "lora_name")
        await self._model.control.call(UnloadAdapter(name))
        return listed
