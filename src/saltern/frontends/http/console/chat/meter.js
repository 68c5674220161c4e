// An answer's figures. Times are the browser's, and counts are the server's.

const LEAST_SPAN_MS = 100; // chunks that arrive closer together say nothing about the rate

export class Meter {
  #sentMs = performance.now();
  #first = null;
  #latest = null;

  add(usage) {
    this.#latest = { ms: performance.now(), usage };
    if (usage.completion_tokens > 0) this.#first ??= this.#latest;
  }

  figures() {
    if (this.#first === null) return [];
    const [first, { ms, usage }] = [this.#first, this.#latest];
    const rate =
      ms - first.ms >= LEAST_SPAN_MS
        ? (usage.completion_tokens - first.usage.completion_tokens) / (ms - first.ms)
        : usage.completion_tokens / (ms - this.#sentMs);
    return [
      `${(1000 * rate).toFixed(1)} tokens/s`,
      `first token in ${duration(first.ms - this.#sentMs)}`,
      `${usage.completion_tokens} ${usage.completion_tokens === 1 ? "token" : "tokens"}`,
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    ];
  }
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
