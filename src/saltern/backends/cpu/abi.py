"""The Python mirror of csrc/saltern.h."""

import ctypes
import enum
import struct
from ctypes import c_char_p, c_float, c_int32, c_size_t, c_void_p

ABI_VERSION = 12  # raise it with any other version, so that a stale build is refused

ARITHMETIC_VERSION = 3
"""Part of the fingerprint. It rises with any change to the kernels that changes a result's bits."""

WIDTH_UNIT = 32
MAX_HEAD_DIM = 256


def padded(width: int, unit: int = WIDTH_UNIT) -> int:
    return -(-width // unit) * unit


class Format(enum.IntEnum):
    FIXED16 = 0
    BF16_DOT = 1
    BF16 = 2
    F16 = 3
    F32 = 4
    INT8 = 5
    INT6 = 6
    INT4 = 7
    Q8_0 = 8
    Q5_0 = 9
    Q4_0 = 10
    Q5_1 = 11
    Q4_1 = 12
    Q6_K = 13
    Q5_K = 14
    Q4_K = 15
    MXFP4_A8 = 16
    MXFP4_A16 = 17


class Op(enum.IntEnum):
    EMBED = 0
    RMS_NORM = 1
    LINEAR = 2
    GLU = 3
    ANGLES = 4
    ATTENTION = 5
    WANTED = 6
    JOIN = 7
    GATE = 8
    ADD_POSITIONS = 9
    ADD_TYPES = 10
    LAYER_NORM = 11
    POOL = 12
    FULL_ATTENTION = 13
    SOFT_CAP = 14
    EXPERT_GLU = 15
    EXPERT_LINEAR = 16
    MIX = 17
    INPUT = 18
    GATHER = 19
    TILE_ATTENTION = 20
    REMEMBER = 21
    CROSS_ATTENTION = 22


# In the order of `enum activation`, `enum gating` and `enum pooling`.
ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "relu", "silu", "tanh")
GATINGS = ("silu", "gelu_tanh", "clamped")
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Call(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "out source add matrix vector query_norm key_norm"),
        *_fields(c_int32, "op format in_width out_width add_width"),
        *_fields(c_int32, "wanted_only layer window variant rows"),
        *_fields(c_float, "epsilon scale limit"),
    )


class Shape(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "threads vocab_size max_inputs layers heads kv_heads head_dim"),
        *_fields(c_int32, "max_slices max_rows max_wanted block_size blocks"),
        *_fields(c_int32, "bidirectional token_types learned_positions first_position"),
        *_fields(c_int32, "window_layers window_blocks window"),
        *_fields(c_int32, "experts chosen renormalize tower"),
        *_fields(c_int32, "memory_positions memory_rows"),
    )


class Blocks(ctypes.Structure):
    _fields_ = tuple(_fields(c_void_p, "quants scales offsets sub_scales sub_offsets exponents"))


class Update(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "down scales up panels"), ("ranks", c_int32))


# These three are built on every step, and `struct` builds them faster than ctypes does.
SLICE = struct.Struct("6P6i")
DRAW = struct.Struct("Q4P6i6f")
SCORE = struct.Struct("5if")

EXPECTED_ABI = (
    ABI_VERSION,
    ctypes.sizeof(Call),
    ctypes.sizeof(Shape),
    SLICE.size,
    DRAW.size,
    SCORE.size,
    ctypes.sizeof(Blocks),
    ctypes.sizeof(Update),
)

# Each function's result, then its arguments.
FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "saltern_tiers": (c_char_p, []),
    "saltern_pool_open": (c_void_p, [c_int32]),
    "saltern_pool_close": (None, [c_void_p]),
    "saltern_packed_bytes": (c_size_t, [c_int32, c_int32, c_int32]),
    "saltern_pack": (None, [c_void_p, c_int32, c_void_p, c_int32, c_int32, c_void_p]),
    "saltern_pack_blocks": (None, [c_void_p, c_int32, c_void_p, c_int32, c_int32, c_void_p]),
    "saltern_kv_bytes_per_token": (c_size_t, [c_void_p]),
    "saltern_workspace_bytes": (c_size_t, [c_void_p]),
    "saltern_runtime": (c_void_p, [c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_void_p]),
    "saltern_forward": (c_int32, [c_void_p, c_void_p, c_int32]),
    "saltern_run_stage": (c_int32, [c_void_p, c_int32, c_int32]),
    "saltern_sample": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p]),
    "saltern_score": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p, c_void_p]),
}
