"""From an encoder's checkpoint to an engine, in whichever process runs it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from saltern.backends.choice import encoder_backend, usable_bytes
from saltern.backends.encoding import EncoderBackend, EncoderRunner
from saltern.contracts.client import EngineInfo
from saltern.contracts.options import EngineOptions
from saltern.contracts.progress import Progress
from saltern.contracts.state.board import Board
from saltern.engine.encoder.core import EncoderEngine, kind_of
from saltern.engine.encoder.plan import EncoderPlan, plan_encoder
from saltern.engine.operating.editions import Editions, open_edition
from saltern.formats.checkpoint import Checkpoint
from saltern.models.encoder import Encoder
from saltern.models.registry import encoder_builder


def plan_encoder_backend(
    model: Encoder, options: EngineOptions
) -> tuple[EncoderBackend, EncoderPlan]:
    backend = encoder_backend(model, options)
    size_bytes = usable_bytes(backend.footprint.device)
    return backend, plan_encoder(backend, model, options, usable_bytes=size_bytes)


def load_encoder(
    checkpoint: Checkpoint,
    options: EngineOptions,
    progress: Progress,
    *,
    hang_timeout_s: float,
    home: Callable[[], Path],
    board: Board | None = None,
) -> tuple[EncoderEngine, EngineInfo, Editions]:
    """What `wiring.load_engine` does for an encoder."""
    edition = 0 if board is None else board.standing.edition
    weights, pack_folder = open_edition(checkpoint, edition, home)
    build = encoder_builder(checkpoint)
    model = build(weights)
    backend, plan = plan_encoder_backend(model, options)
    runner = backend.load(plan.capacity, progress, pack_folder)
    engine = EncoderEngine(runner, model, plan, board=board, hang_timeout_s=hang_timeout_s)
    info = EngineInfo(
        fingerprint=runner.fingerprint,
        vocab_size=model.vocab_size,
        max_model_len=plan.limits.max_seq_len,
        max_num_seqs=plan.limits.max_batch_size,
        max_num_batched_tokens=plan.limits.max_num_tokens,
        block_size=0,
        backend=backend.footprint.backend,
        device=backend.footprint.device,
        exact=backend.footprint.exact,
        cpu_tier=backend.footprint.cpu_tier,
        threads=backend.footprint.threads,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=0,
        pid=os.getpid(),
        kind=kind_of(model),
        output_size=model.width,
    )
    return engine, info, Editions(checkpoint, edition, home, partial(_load_update, build, options))


def _load_update(
    build: Callable[[Checkpoint], Encoder],
    options: EngineOptions,
    weights: Checkpoint,
    pack_folder: Path | None,
    progress: Progress,
) -> EncoderRunner:
    backend, plan = plan_encoder_backend(build(weights), options)
    return backend.load(plan.capacity, progress, pack_folder)
