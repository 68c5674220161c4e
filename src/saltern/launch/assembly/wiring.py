"""From a checkpoint to an engine, in whichever process runs it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from saltern import __version__
from saltern.backends.choice import decoder_backend, usable_bytes
from saltern.backends.cpu.weight_cache import cache_folder
from saltern.backends.ops import Model
from saltern.backends.runner import Backend, Capacity, Footprint, Runner
from saltern.contracts.adapters import MAX_ADAPTERS
from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import format_size
from saltern.contracts.options import EngineOptions
from saltern.contracts.progress import Progress
from saltern.contracts.state.board import Board
from saltern.engine.core import Engine
from saltern.engine.disk.folder import Folder
from saltern.engine.disk.labels import load_key
from saltern.engine.disk.layout import Layout
from saltern.engine.disk.store import DEFAULT_DISK_BYTES, Store, check_path, disk_blocks, open_store
from saltern.engine.handoff.side import Membership
from saltern.engine.memory import MemoryPlan, plan_memory
from saltern.engine.operating.adapters import Adapters
from saltern.engine.operating.editions import Editions, open_edition
from saltern.engine.stepped import Stepped
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.vocabulary import Vocabulary
from saltern.launch.assembly.encoders import load_encoder
from saltern.launch.assembly.manifest import Manifest
from saltern.launch.assembly.membership import join_fleet, noted_in
from saltern.models.registry import build_model


def plan_backend(model: Model, options: EngineOptions) -> tuple[Backend, MemoryPlan]:
    backend = decoder_backend(model, options)
    size_bytes = usable_bytes(backend.footprint.device)
    plan = plan_memory(backend, options, max_positions=model.max_positions, usable_bytes=size_bytes)
    return backend, plan


def plan_disk(footprint: Footprint, options: EngineOptions) -> int:
    """Count the blocks that the disk tier may hold, without touching it. Raises InvalidOption."""
    if options.kv_disk is None:
        return 0
    check_path(Path(options.kv_disk))
    return disk_blocks(_layout("", footprint, options), options.kv_disk_size or DEFAULT_DISK_BYTES)


def plan_adapters(
    footprint: Footprint, plan: MemoryPlan, options: EngineOptions, *, restarting: bool = False
) -> int:
    """The bytes that LoRA adapters may take, or 0 if there can be none. Raises InvalidOption."""
    asked = "--lora-modules" if options.lora_modules else options.lora_memory and "--lora-memory"
    if footprint.backend != "native" or (footprint.media and footprint.media.leads):
        if asked:
            raise InvalidOption(f"{asked} needs a text generation model on the native backend.")
        return 0
    left_bytes = plan.left_bytes
    if (options.lora_memory or 0) > left_bytes and not restarting:
        raise InvalidOption(
            f"--lora-memory is {format_size(options.lora_memory or 0)}, but the model and its KV "
            f"cache leave {format_size(left_bytes)}. Lower it, or --kv-cache-size."
        )
    return options.lora_memory or max(1, left_bytes // 2)


def open_disk(
    runner: Runner,
    footprint: Footprint,
    options: EngineOptions,
    *,
    restarting: bool = False,
    updated: bool = False,
) -> Store | None:
    if options.kv_disk is None:
        return None
    folder = Folder(Path(options.kv_disk), _layout(runner.fingerprint, footprint, options))
    key = load_key(cache_folder() / "kv-disk.key")
    size_bytes = options.kv_disk_size or DEFAULT_DISK_BYTES
    return open_store(folder, size_bytes, runner, key, restarting=restarting, updated=updated)


def open_fleet(
    footprint: Footprint, options: EngineOptions, peers_file: Path | None = None
) -> Membership | None:
    return join_fleet(options, partial(_layout, footprint=footprint, options=options), peers_file)


def _layout(fingerprint: str, footprint: Footprint, options: EngineOptions) -> Layout:
    # Equal fingerprints promise equal answers, but not the same order of bytes in a block.
    model = f"{fingerprint} {footprint.backend} {footprint.cpu_tier} {__version__}"
    size = options.block_size
    return Layout(
        model, size, footprint.kv_bytes_per_token * size, footprint.window_bytes_per_token * size
    )


def load_engine(
    manifest: Manifest,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    options: EngineOptions,
    progress: Progress,
    *,
    hang_timeout_s: float,
    home: Callable[[], Path],
    board: Board | None = None,
) -> tuple[Stepped, EngineInfo, Editions]:
    """After an update, this loads its weights, which are kept in the folder that `home` gives."""
    if manifest.encoder:
        return load_encoder(
            checkpoint, options, progress, hang_timeout_s=hang_timeout_s, home=home, board=board
        )
    edition = 0 if board is None else board.standing.edition
    weights, pack_folder = open_edition(checkpoint, edition, home)
    model = build_model(weights, options.max_model_len)
    backend, plan = plan_backend(model, options)
    restarting = board is not None and board.processes().engine_restarts > 0
    if not restarting:
        plan_disk(backend.footprint, options)  # before the weights are packed, which is slow
    peers_file = None if board is None else home() / "peers.json"
    board, adapters = board or Board(), None
    if adapter_bytes := plan_adapters(backend.footprint, plan, options, restarting=restarting):
        adapters = Adapters(board, home, model_name=manifest.name, limit_bytes=adapter_bytes)
        adapters.start(options.lora_modules or (), weights)
    with ExitStack() as undo:
        membership = open_fleet(backend.footprint, options, peers_file)
        if membership is not None and membership.listener is not None:
            undo.callback(membership.listener.close)
        runner = backend.load(plan.capacity, progress, pack_folder)
        undo.callback(runner.close)
        if adapters is not None:
            adapters.fill(runner)
        store = open_disk(
            runner, backend.footprint, options, restarting=restarting, updated=edition > 0
        )
        undo.pop_all()
    engine = Engine(
        runner,
        plan,
        vocabulary=vocabulary,
        eos_token_ids=frozenset(manifest.eos_token_ids),
        prefix_caching=options.enable_prefix_caching,
        speculative=options.speculative == "ngram",
        store=store,
        membership=membership,
        board=board,
        hang_timeout_s=hang_timeout_s,
    )
    loader = partial(_load_update, options, plan.capacity)
    editions = Editions(checkpoint, edition, home, loader, adapters)
    info = _engine_info(runner.fingerprint, model, backend.footprint, plan)
    if adapters is not None:
        info = replace(info, max_adapters=MAX_ADAPTERS, adapter_bytes=adapter_bytes)
    return engine, noted_in(info, options, membership), editions


def _load_update(
    options: EngineOptions,
    capacity: Capacity,
    weights: Checkpoint,
    pack_folder: Path | None,
    progress: Progress,
) -> Runner:
    backend, plan = plan_backend(build_model(weights, options.max_model_len), options)
    if plan.capacity.max_model_len != capacity.max_model_len:  # a restart would then fail
        raise InvalidOption(
            f"In these dtypes they leave memory for a context of {plan.capacity.max_model_len} "
            f"tokens, not {capacity.max_model_len}. Use the dtypes of the served model."
        )
    return backend.load(capacity, progress, pack_folder)


def _engine_info(
    fingerprint: str, model: Model, footprint: Footprint, plan: MemoryPlan
) -> EngineInfo:
    return EngineInfo(
        fingerprint=fingerprint,
        vocab_size=model.vocab_size,
        max_model_len=plan.capacity.max_model_len,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=plan.capacity.max_rows,
        block_size=plan.capacity.block_size,
        backend=footprint.backend,
        device=footprint.device,
        exact=footprint.exact,
        cpu_tier=footprint.cpu_tier,
        threads=footprint.threads,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=plan.kv_cache_bytes,
        pid=os.getpid(),
        kind="transcriber" if footprint.media and footprint.media.leads else "generator",
        media=footprint.media,
    )
