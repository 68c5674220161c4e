"""Fetch files from the Hugging Face hub, and explain its refusals."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, errors, hf_hub_download

from saltern.contracts.errors import ModelError
from saltern.contracts.progress import Advance, Progress
from saltern.formats.checkpoint import WEIGHTS, no_weights_error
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
    sizes: Mapping[str, int]  # of every file, in bytes
    cache: CachedRepo

    @classmethod
    def look_up(cls, model: str, revision: str, cache: CachedRepo) -> Self:
        with _explained(model, revision):
            info = HfApi().model_info(
                model, revision=revision, files_metadata=True, timeout=_LOOK_UP_TIMEOUT_S
            )
        if info.sha is None or not COMMIT.fullmatch(info.sha):
            raise HubUnreachable(f"The hub named no commit for {model}. Check HF_ENDPOINT.")
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return cls(model=model, commit=info.sha, sizes=sizes, cache=cache)

    @property
    def folder(self) -> Path:
        return self.cache.snapshot(self.commit)

    def download(self, names: Sequence[str], label: str, progress: Progress) -> None:
        """Fetch those of the files that are not cached, under one bar."""
        for name in names:
            if name == WEIGHTS and name not in self.sizes:
                raise no_weights_error(self.model, self.sizes)
            if name not in self.sizes:
                raise ModelError(
                    f"{self.model} has no {name} on the hub. "
                    "Choose a complete model in transformers' format, with safetensors weights."
                )
        names = [name for name in names if not (self.folder / name).exists()]
        if not names:
            return
        with progress(f"Downloading {label}", sum(self.sizes[name] for name in names)) as advance:
            for name in names:
                self._fetch(name, advance)

    def _fetch(self, name: str, advance: Advance) -> None:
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
        advance(max(0, self.sizes[name] - reported_bytes))  # another commit may have supplied it


@contextmanager
def _explained(model: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then {_LOG_IN}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{model} is neither a folder here nor a model on the hub. "
            f"Check the spelling; if the model is private, {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{model} has no revision {revision!r}. Check --revision.") from error
    except errors.OfflineModeIsEnabled as error:
        raise HubUnreachable(
            f"{model} is not a folder, the hub cache has no whole copy, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model."
        ) from error
    except Exception as error:  # the HTTP client, Xet and the disk share no narrower base class
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubUnreachable(
            f"{model} is not a folder, and it could not be downloaded from the hub ({cause}). "
            "Check the name, the network and the disk, then try again: finished files are kept."
        ) from error
