// Rounds weights to a block format with one scale and no offset.
//
// The obvious scale puts the largest weight at the end of the range. One a little off often lands
// the other 31 closer to whole numbers, so several are tried, each refitted by least squares.
#include "blocks.h"

enum { TRIALS = 32 };

INLINE vf nearest_quant(struct layout layout, vf x) {
  x = vf_min(vf_max(x, vf_set((float)-layout.zero)), vf_set((float)(layout.zero - 1)));
  return vf_from_vi(vi_round(x));
}

// The weight of greatest size, with its sign, which goes to the longer, negative side of the range.
static void find_extremes(float weights[BLOCK][LANES], float extremes[LANES]) {
  for (int lane = 0; lane < LANES; lane++) extremes[lane] = 1e-15f;
  for (int k = 0; k < BLOCK; k++)
    for (int lane = 0; lane < LANES; lane++)
      extremes[lane] =
          fabsf(weights[k][lane]) > fabsf(extremes[lane]) ? weights[k][lane] : extremes[lane];
}

// Rounds the weights times `inverse`, and gives the best scale for those quants and its error.
static void try_scale(struct layout layout, float weights[BLOCK][LANES], vf inverse,
                      float scales[LANES], float errors[LANES]) {
  vf misses = vf_zero(), overlap = vf_zero(), squares = vf_set(1e-6f);
  for (int k = 0; k < BLOCK; k++) {
    vf x = vf_mul(vf_load(weights[k]), inverse), quant = nearest_quant(layout, x),
       miss = vf_sub(x, quant);
    misses = vf_fma(miss, miss, misses);
    overlap = vf_fma(miss, quant, overlap);
    squares = vf_fma(quant, quant, squares);
  }
  vf stretch = vf_div(overlap, squares);
  vf_store(scales, vf_div(vf_add(vf_set(1), stretch), inverse));
  vf_store(errors, vf_div(vf_sub(misses, vf_mul(overlap, stretch)), vf_mul(inverse, inverse)));
}

void quantize_block(struct layout layout, float weights[BLOCK][LANES], uint8_t quants[LANES][BLOCK],
                    uint16_t scales[LANES]) {
  // The extreme weight is placed from one step beyond the range to some way inside it.
  const float reach = (float)layout.zero + 1, spread = 2.2f + (float)layout.zero / 12;
  float extremes[LANES], best_scales[LANES] = {0}, best_errors[LANES], tried[LANES], errors[LANES];
  find_extremes(weights, extremes);
  vf_store(best_errors, vf_set(INFINITY));
  for (int trial = 0; trial < TRIALS; trial++) {
    vf target = vf_set(spread * (float)trial / TRIALS - reach);
    try_scale(layout, weights, vf_div(target, vf_load(extremes)), tried, errors);
    for (int lane = 0; lane < LANES; lane++)
      if (errors[lane] < best_errors[lane])
        best_errors[lane] = errors[lane], best_scales[lane] = tried[lane];
  }
  float inverses[LANES], rounded[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    float scale = from_half(scales[lane] = to_half(best_scales[lane]));
    inverses[lane] = scale == 0 ? 0 : 1 / scale;
  }
  for (int k = 0; k < BLOCK; k++) {
    vf_store(rounded, nearest_quant(layout, vf_mul(vf_load(weights[k]), vf_load(inverses))));
    for (int lane = 0; lane < LANES; lane++)
      quants[lane][k] = (uint8_t)((int)rounded[lane] + layout.zero);
  }
}
