"""The sampler's noise: the same function of seed, choice, position and token as in `sample.c`."""

from collections.abc import Sequence

import numpy as np
import torch

from saltern.backends.runner import Draw
from saltern.backends.torch.staging import send

_WORD = 2**32 - 1
_ROUNDS = 10
_LANES = 16
_RUN = 4 * _LANES  # tokens that share 16 counters


def exponential_times(
    draws: Sequence[Draw], vocab_size: int, device: torch.device, tokens: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a float64 time for each of `tokens`, [draws, any], or else for every token.

    Token `t` takes word `t // 16 % 4` of the counter `t // 64 * 16 + t % 16`.
    """
    if tokens is not None and 4 * tokens.shape[1] < vocab_size:
        four = torch.stack(_philox(draws, tokens // _RUN * _LANES + tokens % _LANES), dim=2)
        words = four.gather(2, (tokens // _LANES % 4)[..., None])[..., 0]
    else:
        counters = torch.arange(-(-vocab_size // _RUN) * _LANES, device=device)
        runs = [word.view(len(draws), -1, _LANES) for word in _philox(draws, counters[None])]
        words = torch.stack(runs, dim=2).flatten(1)
        words = words[:, :vocab_size] if tokens is None else words.gather(1, tokens)
    return words.double().mul_(-(2.0**-32)).add_(1 - 2.0**-33).log_().neg_()


def _philox(draws: Sequence[Draw], counters: torch.Tensor) -> list[torch.Tensor]:
    """Philox4x32-10 (Salmon et al., 2011) of (counter, position, choice, 0), in int64."""
    fields = [
        (each.length - each.prompt_length, each.choice, *divmod(each.sampling.seed, 2**32))
        for each in draws
    ]
    position, choice, high, low = np.array(fields, np.int64).T
    rounds = np.arange(_ROUNDS)[:, None]
    lines = [position, choice, 0 * choice, low + rounds * 0x9E3779B9, high + rounds * 0xBB67AE85]
    b, c, d, *keys = send(np.vstack(lines), counters.device)[..., None]
    a = counters
    # A product may wrap around, which keeps its 64 bits. Only factors need their high bits cleared.
    for low_key, high_key in zip(keys[:_ROUNDS], keys[_ROUNDS:], strict=True):
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a = (from_c >> 32 ^ b).bitwise_xor_(low_key).bitwise_and_(_WORD)
        c = (from_a >> 32 ^ d).bitwise_xor_(high_key).bitwise_and_(_WORD)
        b, d = from_c, from_a
    return [a, b.bitwise_and_(_WORD), c, d.bitwise_and_(_WORD)]
