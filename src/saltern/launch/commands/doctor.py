"""`saltern doctor`: what `serve` would find, without downloading or packing any weights."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from saltern import __version__
from saltern.backends.choice import choose
from saltern.backends.cpu.library import available_tiers, choose_tier
from saltern.backends.machine import cpu_name, usable_cpus, usable_memory_bytes
from saltern.backends.ops import Model, tower_of
from saltern.backends.runner import Footprint
from saltern.contracts.option_kinds import format_size
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.contracts.state.board import Board
from saltern.engine.operating.adapters import Adapters
from saltern.formats.checkpoint import Checkpoint, open_checkpoint
from saltern.launch.assembly.encoders import plan_encoder_backend
from saltern.launch.assembly.preparing import context_note, find_supported, quantization_in_force
from saltern.launch.assembly.wiring import plan_adapters, plan_backend, plan_disk
from saltern.launch.progress import show_progress
from saltern.models.encoder import Encoder
from saltern.models.registry import build_encoder, build_model, is_encoder
from saltern.text.chat_files import load_chat_template
from saltern.text.tokenizer import Tokenizer


def doctor(name: str, model_options: ModelOptions, options: EngineOptions) -> int:
    """The machine comes first, so that it is shown even when the model is then refused."""
    _show("saltern", __version__)
    _show("CPU", cpu_name())
    _show("CPU tier", f"{choose_tier()} (this CPU runs {', '.join(available_tiers())})")
    _show("Threads", f"{options.threads or usable_cpus()} ({usable_cpus()} usable cores)")
    _show("Memory", format_size(usable_memory_bytes()))
    _show("GPU", _gpus())
    choice = choose(options)
    unused = f" (the GPU is not used: {choice.passed_over})" if choice.passed_over else ""
    _show("Backend", f"{choice.backend} on {choice.device}{unused}")

    source = find_supported(name, model_options, options, show_progress)
    supported = f"{name}: the architecture is supported"
    if source.is_file() or source == Path(name).absolute() or any(source.glob("*.safetensors")):
        checkpoint = open_checkpoint(source)
        model = (
            build_encoder(checkpoint)
            if is_encoder(checkpoint.config)
            else build_model(checkpoint, options.max_model_len)
        )
        _show("Model", supported)
        if tower := tower_of(model):
            if (needed := choose(options, media=True)).backend != choice.backend:
                _show("Backend", f"{needed.backend} after all: {needed.passed_over}")
            kinds, tokens = ", ".join(tower.shape.modalities), tower.shape.tile_tokens
            _show("Media", f"{kinds}; a tile fills {tokens} tokens")
        if quantization := quantization_in_force(checkpoint, options):
            _show("Quantization", quantization)
        if isinstance(model, Encoder):
            _show_encoder_plan(source, model, options)
        else:
            _show_plan(source, model, options, checkpoint)
            if note := context_note(checkpoint, options):
                _show("Note", note)
    else:
        _show("Model", supported if source.is_dir() else f"{name}: on the hub, and not checked")
        _show("Memory plan", "needs the weights, which `saltern serve` downloads")
    return 0


def _show_plan(source: Path, model: Model, options: EngineOptions, checkpoint: Checkpoint) -> None:
    tokenizer = Tokenizer(source, vocab_size=model.vocab_size)
    template = load_chat_template(source, tokenizer, None)
    tower = tower_of(model)
    if tower and tower.shape.leads:
        window = f"a window of audio takes {tower.shape.tile_tokens} tokens of the context"
        _show("Kind", f"a speech recognition model: {window}")
    else:
        _show("Chat template", "found" if template else "none; chat needs --chat-template")
    backend, plan = plan_backend(model, options)
    _show_exactness(backend.footprint)
    capacity = plan.capacity
    _show("Context", f"{capacity.max_model_len} tokens, up to {plan.max_num_seqs} sequences")
    _show(
        "Memory plan",
        f"weights {format_size(plan.weight_bytes)}, "
        f"scratch up to {format_size(plan.scratch_bytes)}, "
        f"KV cache up to {format_size(plan.kv_cache_bytes)} "
        f"({capacity.blocks} blocks of {capacity.block_size} tokens)",
    )
    if capacity.window is not None:
        _show("Window", f"{capacity.window} tokens; {capacity.window_blocks} window blocks")
    if blocks := plan_disk(backend.footprint, options):
        _show("Disk cache", f"{options.kv_disk}: up to {blocks * capacity.block_size} tokens")
    if limit_bytes := plan_adapters(backend.footprint, plan, options):
        _show_adapters(options, checkpoint, limit_bytes)


def _show_adapters(options: EngineOptions, checkpoint: Checkpoint, limit_bytes: int) -> None:
    board = Board()
    with TemporaryDirectory() as home:
        adapters = Adapters(board, lambda: Path(home), model_name="", limit_bytes=limit_bytes)
        adapters.start(options.lora_modules or (), checkpoint)
    for each in board.standing.adapters:
        _show("Adapter", f"{each.adapter.name!a} fits, and takes {format_size(each.size_bytes)}")


def _show_encoder_plan(source: Path, model: Encoder, options: EngineOptions) -> None:
    Tokenizer(source, vocab_size=model.vocab_size)  # checks it
    if model.labels:
        _show("Kind", f"a cross-encoder model: {model.width} label{'s' * (model.width > 1)}")
    else:
        steps = f"{' and '.join(model.pooling)} pooling{', normalized' * model.normalize}"
        _show("Kind", f"an embedding model: {model.width} dimensions, {steps}")
    backend, plan = plan_encoder_backend(model, options)
    _show_exactness(backend.footprint)
    limits = plan.limits
    _show(
        "Context",
        f"{limits.max_seq_len} tokens an input; "
        f"up to {limits.max_batch_size} inputs and {limits.max_num_tokens} tokens a step",
    )
    weights, scratch = format_size(plan.weight_bytes), format_size(plan.scratch_bytes)
    _show("Memory plan", f"weights {weights}, scratch up to {scratch}")


def _gpus() -> str:
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
    except FileNotFoundError:
        return "none found (no nvidia-smi)"
    except (OSError, subprocess.SubprocessError):
        return "none found (nvidia-smi failed)"
    return "; ".join(listing.stdout.splitlines()) or "none found"


def _show_exactness(footprint: Footprint) -> None:
    untested = f"not promised: {footprint.backend} has not been tested for it on this hardware"
    _show("Exactness", "promised" if footprint.exact else untested)


def _show(label: str, value: str) -> None:
    print(f"{label:<15}{value}", flush=True)
