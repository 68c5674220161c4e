"""Notices a choice that is going in circles, by LMDeploy's rule."""

from collections import Counter, deque
from collections.abc import Sequence

from saltern.contracts.limits import REPETITION_WINDOW


class Repeats:
    """Counts the n-grams among the latest output tokens. Copies may overlap."""

    def __init__(self, size: int, threshold: int) -> None:
        self._size = size
        self._threshold = threshold
        self._latest = b""  # the last `size` tokens, at four bytes each
        self._window: deque[bytes] = deque()
        self._counts: Counter[bytes] = Counter()

    def skip(self, tokens: Sequence[int]) -> None:
        for token in tokens[-REPETITION_WINDOW:]:
            self.push(token)

    def push(self, token: int) -> bool:
        """Tell whether the n-gram that this token ends has now been seen `threshold` times."""
        ngram = self._latest = (self._latest + token.to_bytes(4))[-4 * self._size :]
        if len(ngram) < 4 * self._size:
            return False
        self._window.append(ngram)
        self._counts[ngram] += 1
        if len(self._window) > REPETITION_WINDOW - self._size + 1:
            oldest = self._window.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        return self._counts[ngram] >= self._threshold
