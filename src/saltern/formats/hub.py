"""Turn a model's name into a folder or a GGUF file on disk, downloading only what is missing."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from saltern.contracts.errors import ModelError
from saltern.contracts.progress import Progress, no_progress
from saltern.formats.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, read_index
from saltern.formats.gguf.files import choice_of, gguf_models, has_gguf_name, is_gguf, part_names
from saltern.formats.hub_cache import CachedRepo
from saltern.formats.json_file import read_json
from saltern.formats.sentence_files import (
    MODULES,
    SETTINGS,
    TRANSFORMER_SETTINGS,
    is_encoder,
    read_modules,
)

logger = logging.getLogger(__name__)

_TOKENIZER = "tokenizer.json"
_SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    _TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    INDEX,
)
_NAME = r"\w([\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?!.*(--|\.\.))({_NAME}/)?{_NAME}", re.ASCII)
_HUB_FILE = re.compile(rf"(?!.*\.\.)({_NAME}/{_NAME})/(?P<file>(\w[\w.+-]*/)*\w[\w.+-]*)", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]{0,199}")


def find_model(
    model: str,
    *,
    revision: str | None = None,
    weights: bool = True,
    progress: Progress = no_progress,
) -> Path:
    """Return the model's folder or GGUF file.

    With `weights` false, only a folder's small files need be there, and a GGUF file need not.
    """
    path = Path.home() / model[2:] if model.startswith("~/") else Path(model)
    try:
        local = _find_local(model, path)
    except OSError as error:
        raise ModelError(f"{model} cannot be read: {error.strerror}.") from None
    if local:
        if revision is not None:
            raise ModelError(f"--revision applies to a hub id, but {model} is on disk. Omit it.")
        return local.absolute()
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ModelError(f"--revision must be a branch, a tag or a commit, got {revision!r}.")
    if has_gguf_name(model):
        named = _HUB_FILE.fullmatch(model)
        if not named or path.parent.is_dir():
            raise ModelError(
                f"There is no file {model!r}. Give a GGUF file's path, or OWNER/NAME/FILE.gguf "
                "for one on the hub."
            )
        return _find_gguf_on_hub(named[1], named["file"], revision or "main", weights, progress)
    if not _HUB_ID.fullmatch(model):
        raise ModelError(
            f"There is no folder {model!r}, and that is not a hub id of the form OWNER/NAME."
        )
    return _find_on_hub(model, revision or "main", weights, progress)


def _find_local(model: str, path: Path) -> Path | None:
    if path.is_file():
        if not is_gguf(path):
            raise ModelError(
                f"{model} is a file, but not a GGUF file. Give one, a hub id, or the folder that "
                f"holds the model's {CONFIG} and safetensors weights."
            )
        return path
    if not (model and path.is_dir()):
        return None
    names = {entry.name for entry in path.iterdir()}
    models = gguf_models(names)
    if not models or (CONFIG in names and names & {WEIGHTS, INDEX}):
        return path
    if len(models) > 1:
        raise ModelError(f"{path} holds several models. {choice_of(str(path), models)}")
    if not (path / models[0]).is_file():
        raise ModelError(f"{path / models[0]} is not a file, or links to none. Download it again.")
    return path / models[0]


def _find_gguf_on_hub(
    model: str, name: str, revision: str, weights: bool, progress: Progress
) -> Path:
    cache, names = CachedRepo.of(model), part_names(name)
    cached = cache.find(revision)
    if cached and all((cached / part).exists() for part in names):
        return cached / name

    from saltern.formats.hub_download import RemoteRepo

    remote = RemoteRepo.look_up(model, revision, cache)
    remote.require(names)
    if weights:
        remote.download(names, "weights", progress)
        cache.record(revision, remote.folder, absent=())
    return remote.folder / name


def _find_on_hub(model: str, revision: str, weights: bool, progress: Progress) -> Path:
    cache = CachedRepo.of(model)
    cached = cache.find(revision)
    missing = (
        _missing(cached, weights, cache.absent(cached, _small_files(cached))) if cached else []
    )
    if cached and not missing:
        return cached

    # The hub's client is slow to import and stays resident, so a cached start does without it.
    from saltern.formats.hub_download import HubUnreachable, RemoteRepo

    try:
        remote = RemoteRepo.look_up(model, revision, cache)
    except HubUnreachable:
        # Some tools cache a model without recording which optional files it lacks.
        if cached is None or _missing(cached, weights, set(_small_files(cached)) - {_TOKENIZER}):
            raise
        logger.warning(
            "The hub cannot be reached. Using the cached %s, without these optional files: %s.",
            model,
            ", ".join(missing),
        )
        return cached
    asked: list[str] = []
    while (names := _small_files(remote.folder)) != asked:  # some files name others
        present = [name for name in names if name == CONFIG or name in remote.files]
        remote.download(present, "modules" if asked else "tokenizer", progress)
        asked = names
    cache.record(revision, remote.folder, [name for name in asked if name not in remote.files])
    if weights:
        remote.download(_weight_files(remote.folder), "weights", progress)
    return remote.folder


def _missing(folder: Path, weights: bool, absent: Collection[str]) -> list[str]:
    """The files still to fetch. A file appears in the cache only once it is whole."""
    names = [name for name in _small_files(folder) if name == CONFIG or name not in absent]
    if weights:
        names += _weight_files(folder)
    return [name for name in names if not (folder / name).exists()]


def _small_files(folder: Path) -> list[str]:
    """The files to ask for besides the weights, as far as those in the folder can tell."""
    if not _holds_encoder(folder):
        return list(_SMALL_FILES)
    configs = [module.file(CONFIG) for module in read_modules(folder) if module.folder]
    return [*_SMALL_FILES, MODULES, SETTINGS, *TRANSFORMER_SETTINGS, *configs]


def _holds_encoder(folder: Path) -> bool:
    try:
        return is_encoder(read_json(folder / CONFIG))
    except ModelError:  # it is yet to come, or whoever opens the model will report it
        return False


def _weight_files(folder: Path) -> list[str]:
    index = folder / INDEX
    names = sorted(set(read_index(index).values())) if index.exists() else [WEIGHTS]
    modules = read_modules(folder) if _holds_encoder(folder) else []
    return names + [module.file(WEIGHTS) for module in modules if module.kind == "Dense"]
