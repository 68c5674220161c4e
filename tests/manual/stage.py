"""What the manual's examples expect to find: models, files and servers.

A folder wins over a hub id of the same name, so a small random model in the working folder stands
in for each model that an example names.
"""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx

from saltern import LLM
from saltern.contracts.options import DEFAULT_MODEL
from tests.http.serving import serve
from tests.launch.commands import serving
from tests.manual.pages import ROOT
from tests.media.samples import encoded, picture, sound, tone
from tests.tiny import MINILM, make_tiny_encoder
from tests.tiny_lora import make_adapter
from tests.tiny_vision import SMOLVLM, make_tiny_vlm
from tests.tiny_whisper import WHISPER, make_tiny_whisper

_BUILDERS = {
    MINILM: partial(make_tiny_encoder, pooling="mean", normalize=True),
    "cross-encoder/ms-marco-MiniLM-L6-v2": partial(make_tiny_encoder, labels=1),
    SMOLVLM: make_tiny_vlm,
    WHISPER: partial(make_tiny_whisper, max_target_positions=24),
}


class Stage(ExitStack):
    """Models are built, and servers started, on first use. All pages share them."""

    def __init__(self, folder: Path, tiny_model: Path) -> None:
        super().__init__()
        self._files, self._built = folder / "files", folder / "built"
        self._servers: dict[str, dict[str, str]] = {}
        for name in (DEFAULT_MODEL, "models/step-1"):
            _link(self._files / name, tiny_model)
        _link(self._files / "changed.safetensors", tiny_model / "model.safetensors")
        _link(self._files / "examples", ROOT / "examples")
        for seed, name in enumerate(("pirate", "sql", "sql-2")):
            make_adapter(self._files / "adapters" / name, tiny_model, seed=seed)
        (self._files / "photo.jpg").write_bytes(encoded(picture(), "JPEG"))
        for name in ("talk.mp3", "one.mp3", "two.wav"):
            (self._files / name).write_bytes(sound(tone(), container=name[-3:]))

    def furnish(self, folder: Path) -> None:
        for entry in self._files.iterdir():
            _link(folder / entry.name, entry)

    def provide(self, model: str, folder: Path) -> bool:
        """Put a stand-in for this model in the folder, if there is one."""
        if model in _BUILDERS and not (folder / model).exists():
            if not (self._built / model).exists():
                _BUILDERS[model](self._built / model)
            _link(folder / model, self._built / model)
        return (folder / model).is_dir()

    def addresses(self, model: str) -> dict[str, str]:
        """Each address that the manual uses, and where this model's server really listens."""
        if model not in self._servers:
            start = self._start_command if model == DEFAULT_MODEL else self._start_in_process
            self._servers[model] = start(model)
        return self._servers[model]

    def _start_command(self, model: str) -> dict[str, str]:
        flags = ["--threads", "1", "--grpc-port", "0", "--lora-modules", "pirate=adapters/pirate"]
        url = self.enter_context(serving(model, *flags, cwd=self._files, env=dict(os.environ))).url
        options = httpx.get(f"{url}/server_info", trust_env=False).json()["options"]
        return {
            "127.0.0.1:8000": url.removeprefix("http://"),
            "127.0.0.1:9001": f"127.0.0.1:{options['grpc_port']}",
        }

    def _start_in_process(self, model: str) -> dict[str, str]:
        """The same routes on a real socket, without the cost of starting three processes."""
        llm = self.enter_context(LLM(self._built / model, served_model_name=model, threads=1))
        return {"127.0.0.1:8000": f"127.0.0.1:{self.enter_context(serve(llm.served)).port}"}


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
