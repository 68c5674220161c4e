"""From a checkpoint to an engine, in whichever process runs it."""

import os

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.machine import usable_memory_bytes
from saltern.backends.ops import Model
from saltern.backends.runner import Backend, Footprint
from saltern.contracts.board import Board
from saltern.contracts.client import EngineInfo
from saltern.contracts.options import EngineOptions
from saltern.contracts.progress import Progress
from saltern.engine.core import Engine
from saltern.engine.memory import MemoryPlan, plan_memory
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.vocabulary import Vocabulary
from saltern.launch.manifest import Manifest
from saltern.models.registry import build_model


def plan_backend(model: Model, options: EngineOptions) -> tuple[Backend, MemoryPlan]:
    backend = CpuBackend(
        model,
        threads=options.threads,
        quantization=options.quantization,
        arithmetic=options.arithmetic,
    )
    plan = plan_memory(
        backend, options, max_positions=model.max_positions, usable_bytes=usable_memory_bytes()
    )
    return backend, plan


def load_engine(
    manifest: Manifest,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    options: EngineOptions,
    progress: Progress,
    *,
    hang_timeout_s: float,
    board: Board | None = None,
) -> tuple[Engine, EngineInfo]:
    model = build_model(checkpoint)
    backend, plan = plan_backend(model, options)
    runner = backend.load(plan.capacity, progress)
    engine = Engine(
        runner,
        plan,
        vocabulary=vocabulary,
        eos_token_ids=frozenset(manifest.eos_token_ids),
        prefix_caching=options.enable_prefix_caching,
        speculative=options.speculative == "ngram",
        board=board,
        hang_timeout_s=hang_timeout_s,
    )
    return engine, _engine_info(runner.fingerprint, model, backend.footprint, plan)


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
        cpu_tier=footprint.cpu_tier,
        threads=footprint.threads,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=plan.kv_cache_bytes,
        pid=os.getpid(),
    )
