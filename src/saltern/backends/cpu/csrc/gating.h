// How a feed-forward layer's gate and up results become one.
#pragma once
#include "elementary.h"
#include "saltern.h"

INLINE vf vf_gate(enum gating gating, const struct call *call, vf gate, vf up) {
  switch (gating) {
    case GATING_SILU: return vf_mul(vf_silu(gate), up);
    case GATING_GELU_TANH: return vf_mul(vf_gelu_tanh(gate), up);
    case GATING_CLAMPED: break;
  }
  gate = vf_min(vf_set(call->limit), gate);
  up = vf_max(vf_set(-call->limit), vf_min(vf_set(call->limit), up));
  return vf_mul(vf_gated(gate, vf_mul(gate, vf_set(call->scale))), vf_add(up, vf_set(1.0f)));
}
