// Intel's AMX: eight tile registers of up to 16 lines each, and products of two tiles into a third.
// The right tile's lines are [column][2 inputs], which is how matrices are packed anyway.
//
// This is assembly because GCC's intrinsics do not tell the compiler what memory they read.
#pragma once
#include "product.h"

enum { AMX_ROWS = 16, AMX_TILES = 8 };

void multiply_bf16_amx(const struct job *job, const struct strip *strip);

struct amx_shapes {
  _Alignas(VECTOR_BYTES) uint8_t palette;  // 1
  uint8_t reserved[15];
  uint16_t line_bytes[16];  // both are 0 for a tile that is not used
  uint8_t lines[16];
};

INLINE void amx_shape(struct amx_shapes *shapes, int tile, int lines, int line_bytes) {
  shapes->lines[tile] = (uint8_t)lines;
  shapes->line_bytes[tile] = (uint16_t)(lines ? line_bytes : 0);
}

// The shapes belong to the thread. Once they are released, the system has no tiles to save for it.
#define AMX_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define AMX_RELEASE() __asm__ volatile("tilerelease")

// A tile is named by a digit.
#define AMX_MOVE(text, place, stride) \
  __asm__ volatile(text : : "r"(place), "r"((size_t)(stride)) : "memory")
#define AMX_LOAD(tile, from, stride) AMX_MOVE("tileloadd (%0,%1), %%tmm" #tile, from, stride)
// For lines that would only push others out of the first-level cache.
#define AMX_STREAM(tile, from, stride) AMX_MOVE("tileloaddt1 (%0,%1), %%tmm" #tile, from, stride)
#define AMX_STORE(tile, to, stride) AMX_MOVE("tilestored %%tmm" #tile ", (%0,%1)", to, stride)
#define AMX_ZERO(tile) __asm__ volatile("tilezero %tmm" #tile)
#define AMX_DOT(sums, left, right) \
  __asm__ volatile("tdpbf16ps %tmm" #right ", %tmm" #left ", %tmm" #sums)
