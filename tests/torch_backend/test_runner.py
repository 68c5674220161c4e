"""The torch backend on the CPU, driven without an engine. Other folders run the features on it."""

import gc
import random
import shutil
import weakref
from array import array
from contextlib import closing

import numpy as np
import pytest
import torch

from saltern.backends.cpu.abi import POOLINGS
from saltern.backends.encoding import EncoderCapacity, Input
from saltern.backends.runner import NO_BLOCK, Capacity, Slice
from saltern.backends.torch import packed
from saltern.backends.torch.backend import TorchBackend, TorchEncoderBackend
from saltern.backends.torch.kernels import Linear
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.stepper import Launching
from saltern.contracts.errors import EngineError, ModelError
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_encoder, build_model
from tests.backends.conftest import AWKWARD
from tests.backends.driving import VOCAB, load, load_encoder, random_input, random_tokens
from tests.backends.random_models import write_decoder, write_encoder
from tests.formats.samples.make import SAMPLES, SAMPLES_FOLDER
from tests.models.families import make_family
from tests.models.reference import MAX_MEAN_KL, edit_config, mean_kl, saltern_logprobs
from tests.tiny import write_modules

only_where_exact = pytest.mark.skipif(
    not packed.is_exact(), reason="the torch backend does not promise exactness on this processor"
)
BLOCKS = 128  # in each pool
TOKENS = random_tokens(440, seed=0)


def backend_of(folder, threads=1, **options):
    return TorchBackend(build_model(open_checkpoint(folder)), threads=threads, **options)


def loaded(folder, *, block_size=16, **options):
    """Every block holds NaN."""
    backend = backend_of(folder, **options)
    footprint = backend.footprint
    capacity = Capacity(
        max_model_len=512,
        max_slices=8,
        max_rows=512,
        max_wanted=512,
        block_size=block_size,
        blocks=BLOCKS,
        window_blocks=BLOCKS if footprint.window else 0,
        window=footprint.window,
    )
    runner = backend.load(capacity, no_progress)
    for block in range(capacity.blocks + capacity.window_blocks):
        size = footprint.kv_bytes_per_token if block < BLOCKS else footprint.window_bytes_per_token
        runner.write_block(block, bytearray(b"\xff" * size * block_size))
    return closing(runner)


def piece(tokens, start, stop, blocks=range(32)):
    window_blocks = array("i", [BLOCKS + block for block in blocks])
    return Slice(tokens, array("i", blocks), start, stop, stop - start, window_blocks)


def logits_of(runner, *pieces):
    """Those of the last piece."""
    runner.forward(pieces)
    rows = sum(each.wanted for each in pieces)
    return np.array([runner.logits(row) for row in range(rows - pieces[-1].wanted, rows)])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("awkward"), **AWKWARD)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return make_family("gpt_oss_mxfp4", tmp_path_factory.mktemp("mxfp4"), vocab_size=VOCAB)


@only_where_exact
@pytest.mark.parametrize("name", ["awkward", "mxfp4", "gemma2", "gpt2"])
def test_chunks_neighbours_blocks_and_threads_change_no_bit(name, request, tmp_path):
    own = name in ("awkward", "mxfp4")
    folder = request.getfixturevalue(name) if own else make_family(name, tmp_path, vocab_size=VOCAB)
    with loaded(folder) as runner:
        whole, fingerprint = logits_of(runner, piece(TOKENS, 0, len(TOKENS))), runner.fingerprint
    assert np.isfinite(whole).all()
    window = backend_of(folder).footprint.window or len(TOKENS)
    # Threads are slow on busy cores, so they get few steps, and none of MXFP4's many operations.
    passes = [(1, 48, (1, 1, 2, 3, 7, 31, 70)), (2, 16, (len(TOKENS) - 1,))]
    for threads, block_size, sizes in passes[: 1 if name == "mxfp4" else 2]:
        source, start = random.Random(threads), 0
        blocks = source.sample(range(32), 32)
        with loaded(folder, threads=threads, block_size=block_size) as runner:
            assert runner.fingerprint == fingerprint
            while start < len(TOKENS):
                stop = min(start + source.choice(sizes), len(TOKENS))
                others = [
                    piece(
                        random_tokens(40, start), 0, source.choice((1, 1, 9, 20)), range(n, n + 3)
                    )
                    for n in range(40, 40 + 3 * source.randrange(4), 3)
                ]
                ours, freed = piece(TOKENS, start, stop, blocks), (start + 1 - window) // block_size
                ours.window_blocks[: max(0, freed)] = array("i", [NO_BLOCK] * freed)
                assert logits_of(runner, *others, ours).tobytes() == whole[start:stop].tobytes()
                start = stop


@only_where_exact
@pytest.mark.parametrize("pack", [True, False])
def test_a_product_gives_a_row_the_same_bits_among_any_number(pack):
    generator, kernels = torch.Generator().manual_seed(0), packed.PackedKernels()
    x, weight = (torch.randn(rows, 600, generator=generator) for rows in (250, 50))
    matrix = kernels.prepare(Linear(weight)) if pack else Linear(weight)
    torch.set_num_threads(1)
    whole = kernels.linear(x, matrix)
    for threads, counts in ((1, range(1, 250)), (2, range(1, 16)), (5, (1, 4, 7, 12, 33, 122))):
        torch.set_num_threads(threads)
        assert [n for n in counts if not kernels.linear(x[-n:], matrix).equal(whole[-n:])] == []


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_weights_beyond_float16_keep_their_values(scale):
    generator, kernels = torch.Generator().manual_seed(0), packed.PackedKernels()
    x, weight = torch.randn(2, 8, 64, generator=generator)
    got = kernels.linear(x, kernels.prepare(Linear(weight * scale))) / scale
    assert torch.allclose(got, x @ weight.T, atol=1e-4)


def test_mxfp4_stays_packed_and_only_chosen_experts_are_read(mxfp4):
    stacks, read = [], []

    class Watched(PlainKernels):
        def prepare(self, matrix):
            stacks.extend([matrix] if matrix.weight.dim() == 3 else [])
            return matrix

        def _product(self, x, matrix, expert):
            read.extend([] if expert is None else [(id(matrix), expert)])
            return super()._product(x, matrix, expert)

    with loaded(mxfp4, kernels=Watched()) as runner:
        assert [each.weight.dtype for each in stacks] == [torch.uint8] * 4
        runner.forward([piece(TOKENS, 0, 1)])
        assert len(read) == 4 * 3  # of six
        read.clear()
        runner.forward([piece(TOKENS, 1, 100)])
        assert len(set(read)) == len(read) > 4 * 3


@pytest.mark.parametrize("name", SAMPLES)
def test_a_gguf_file_matches_the_native_backend(name):
    path, tokens = SAMPLES_FOLDER / f"{name}.gguf", [token % 256 for token in TOKENS[:60]]
    divergence = mean_kl(saltern_logprobs(path, tokens, "torch"), saltern_logprobs(path, tokens))
    assert divergence < 5 * MAX_MEAN_KL  # the native backend rounds its activations to 8 bits


def test_blocks_of_both_kinds_can_be_copied_and_moved(awkward):
    footprint = backend_of(awkward).footprint
    with loaded(awkward) as first, loaded(awkward) as second:
        first.forward([piece(TOKENS, 0, 16, [0])])
        for start, size in (
            (0, footprint.kv_bytes_per_token),
            (BLOCKS, footprint.window_bytes_per_token),
        ):
            data = bytearray(16 * size)
            first.copy_block(start, start + 5)
            first.read_block(start + 5, data)
            second.write_block(start + 9, data)
        expected = logits_of(first, piece(TOKENS, 16, 20, [0, 1]))
        assert (logits_of(second, piece(TOKENS, 16, 20, [9, 3])) == expected).all()
    first.read_block(0, data)  # a writer's thread may be late
    with pytest.raises(EngineError, match="unloaded"):
        first.forward([piece(TOKENS, 0, 1)])


def test_waking_gives_the_same_bits_or_says_that_the_files_changed(awkward, tmp_path):
    folder = shutil.copytree(awkward, tmp_path / "model")
    with loaded(folder) as runner:
        before = logits_of(runner, piece(TOKENS, 0, 20))
        runner.release(thorough=True)
        write_decoder(folder, edit=lambda tensors: tensors["model.norm.weight"].fill(2), **AWKWARD)
        with pytest.raises(EngineError, match=r"changed or gone.*update_weights"):
            runner.restore()
        write_decoder(folder, **AWKWARD)
        runner.restore()
        assert (logits_of(runner, piece(TOKENS, 0, 20)) == before).all()


def test_the_fingerprint_follows_the_values_and_the_arithmetic(tmp_path):
    def fingerprint(opener=loaded, **options):
        with opener(tmp_path, **options) as runner:
            return runner.fingerprint

    write_decoder(tmp_path)
    seen = [fingerprint(), fingerprint(load), fingerprint(kernels=PlainKernels())]
    for change in ({"rms_norm_eps": 0.1}, {"rope_theta": 500.0}):
        edit_config(tmp_path, **change)
        seen.append(fingerprint())
    write_decoder(tmp_path, edit=lambda tensors: tensors["lm_head.weight"][-1].fill(0))
    seen.append(fingerprint())
    assert len(set(seen)) == len(seen)
    write_decoder(tmp_path)
    assert fingerprint() == seen[0]


def test_a_damaged_tensor_is_named(tmp_path):
    write_decoder(tmp_path, edit=lambda tensors: tensors["lm_head.weight"][7].fill(np.nan))
    with pytest.raises(ModelError, match=r"lm_head\.weight holds NaN"):
        loaded(tmp_path)


def test_a_step_out_of_range_is_refused(awkward):
    tokens = random_tokens(600, seed=0)
    with loaded(awkward) as runner:
        for pieces in (
            [piece(array("i", [VOCAB]), 0, 1)],
            [piece(tokens, 0, 17, [0])],
            [piece(tokens, 0, 1, [BLOCKS])],
            [piece(tokens, 0, 1, [NO_BLOCK])],
            [piece(tokens, 5, 5)],
            [piece(tokens, 512, 513, range(40))],
            [piece(tokens, 0, 1)] * 9,
            [Slice(tokens, array("i", [0]), 0, 1, 1)],  # it has no window blocks
        ):
            with pytest.raises(EngineError):
                runner.forward(pieces)


@pytest.mark.parametrize("pooled", [False, True])
def test_an_encoder_matches_the_native_one_alone_and_in_a_batch(tmp_path, pooled):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3}
    write_encoder(tmp_path, **sizes, max_position_embeddings=300, pad_token_id=1)
    if pooled:
        edit_config(tmp_path, architectures=["RobertaModel"])
        write_modules(tmp_path, [("Pooling", {"pooling_mode": list(POOLINGS)})])
    inputs = [*map(random_input, (1, 2, 37, 298)), Input(array("i", [5, 1, 1, 9]))]
    with load_encoder(tmp_path) as native:
        expected = native.encode(inputs)
    model, capacity = (
        build_encoder(open_checkpoint(tmp_path)),
        EncoderCapacity(max_inputs=8, max_rows=512),
    )
    warmed = TorchEncoderBackend(model, threads=2, launching=Launching(warm_up=True))
    with closing(warmed.load(capacity, no_progress)) as runner:
        got = runner.encode(inputs)
    assert np.allclose(got, expected, rtol=5e-3, atol=1e-2)
    with closing(TorchEncoderBackend(model, threads=1).load(capacity, no_progress)) as runner:
        runner.release(thorough=False)
        alone = np.concatenate([runner.encode([each]) for each in inputs])
        assert np.allclose(alone, got, rtol=0, atol=0 if packed.is_exact() else 1e-4)
        for bad in (Input(array("i")), Input(array("i", [VOCAB])), Input(array("i", [7] * 299))):
            with pytest.raises(EngineError, match="out of range"):
                runner.encode([bad])


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_sleep_frees_the_memory_without_the_garbage_collector(tmp_path, run_ahead):
    """A server calls `gc.freeze` once it has loaded, so a cycle would stay for good."""
    held = weakref.WeakSet()

    class Watching(PlainKernels):
        def linear(self, x, matrix, *rest):
            held.add(matrix.weight.untyped_storage())
            return super().linear(x, matrix, *rest)

        def store(self, qkv, angles, layer, step):
            held.add(layer.keys.untyped_storage())
            return super().store(qkv, angles, layer, step)

    options = {"kernels": Watching(), "launching": Launching(run_ahead=run_ahead)}
    gc.disable()
    try:
        with loaded(write_decoder(tmp_path), **options) as runner:
            runner.forward([Slice(TOKENS, array("i", [0]), 0, 5, 1)])
            assert len(held) > 3
            runner.release(thorough=False)
            assert not held
    finally:
        gc.enable()
