"""Fetch files from the Hugging Face hub, and explain its refusals."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, errors, hf_hub_download

from saltern.contracts.errors import ModelError
from saltern.contracts.progress import Advance, Progress
from saltern.formats.checkpoint import WEIGHTS, no_weights_error
from saltern.formats.gguf.files import choice_of, gguf_models
from saltern.formats.hub_cache import COMMIT, CachedRepo

_LOOK_UP_TIMEOUT_S = 15
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HubUnreachable(ModelError):
    """The hub gave no answer about the model, as opposed to a refusal."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RemoteRepo:
    """One commit of a repository, so that all files match even if its branch moves meanwhile."""

    model: str
    commit: str
    files: frozenset[str]
    cache: CachedRepo

    @classmethod
    def look_up(cls, model: str, revision: str, cache: CachedRepo) -> Self:
        with _explained(model, revision):
            info = HfApi().model_info(model, revision=revision, timeout=_LOOK_UP_TIMEOUT_S)
        if info.sha is None or not COMMIT.fullmatch(info.sha):
            raise HubUnreachable(f"The hub named no commit for {model}. Check HF_ENDPOINT.")
        files = frozenset(file.rfilename for file in info.siblings or ())
        return cls(model=model, commit=info.sha, files=files, cache=cache)

    @property
    def folder(self) -> Path:
        return self.cache.snapshot(self.commit)

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name == WEIGHTS and name not in self.files:
                raise no_weights_error(self.model, self.files)
            if name.endswith(f"/{WEIGHTS}") and name not in self.files:
                folder = name.removesuffix(WEIGHTS)
                beside = (file for file in self.files if file.startswith(folder))
                raise no_weights_error(f"{self.model}/{folder[:-1]}", beside)
            if name not in self.files:
                remedy = (
                    choice_of(self.model, models)
                    if (models := gguf_models(self.files))
                    else "Choose a complete model in transformers' format, or a GGUF file."
                )
                raise ModelError(f"{self.model} has no {name} on the hub. {remedy}")

    def download(self, names: Sequence[str], label: str, progress: Progress) -> None:
        """Fetch those of the files that are not cached, under one bar."""
        self.require(names)
        names = [name for name in names if not (self.folder / name).exists()]
        if not names:
            return
        sizes = {name: self._size_bytes(name) for name in names}
        with progress(f"Downloading {label}", sum(sizes.values())) as advance:
            for name, size_bytes in sizes.items():
                self._fetch(name, size_bytes, advance)

    def _size_bytes(self, name: str) -> int:
        # Asked of each file, since mirrors leave sizes out of their listings.
        with _explained(self.model, self.commit):
            info = hf_hub_download(
                self.model,
                name,
                revision=self.commit,
                cache_dir=self.cache.root.parent,
                dry_run=True,
            )
        return info.file_size or 0

    def _fetch(self, name: str, size_bytes: int, advance: Advance) -> None:
        reported_bytes = 0

        class Bar:
            """What the hub's client needs of a tqdm. It draws nothing itself."""

            def __init__(self, **options: object) -> None: ...
            def __enter__(self) -> Self:
                return self

            def __exit__(self, *error: object) -> None: ...
            def update(self, done_bytes: int) -> None:
                nonlocal reported_bytes
                reported_bytes += done_bytes
                advance(done_bytes)

            # Xet counts bytes twice, as received and as written. Only the latter add up to a file.
            def update_transfer(self, done_bytes: int) -> None: ...
            def set_postfix_str(self, text: str, refresh: bool = False) -> None: ...
            def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None: ...

        bar: Any = Bar
        with _explained(self.model, self.commit):
            hf_hub_download(
                self.model,
                name,
                revision=self.commit,
                cache_dir=self.cache.root.parent,
                tqdm_class=bar,
            )
        advance(max(0, size_bytes - reported_bytes))  # another commit may have supplied it


@contextmanager
def _explained(model: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client, Xet and the disk share no narrower base class
        # These two only say that something went wrong. Their cause says what.
        vague = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
        cause = error.__cause__ if vague else None
        raise _explain(cause or error, model, revision) from error


def _explain(error: BaseException, model: str, revision: str) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then {_LOG_IN}."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"{model} is neither a folder here nor a model on the hub. "
            f"Check the spelling; if the model is private, {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{model} has no revision {revision!r}. Check --revision.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubUnreachable(
            f"{model} is not a folder, the hub cache has no whole copy, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return HubUnreachable(
            f"{model} is not a folder, and the hub or a proxy refused it "
            f"(HTTP {error.response.status_code}). Check the name, then {_LOG_IN}."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return HubUnreachable(
        f"{model} is not a folder, and it could not be downloaded from the hub ({cause}). "
        "Check the name, the network and the disk, then try again: finished files are kept."
    )
