// An answer's figures. Times are the browser's, and counts are the server's.

import { count, counted, seconds } from "../shell/numbers.js";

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
    const cached = usage.prompt_tokens_details.cached_tokens;
    return [
      `${(1000 * rate).toFixed(1)} tokens/s`,
      `first token in ${seconds((first.ms - this.#sentMs) / 1000)}`,
      counted(usage.completion_tokens, "token"),
      `${count(cached)} of ${counted(usage.prompt_tokens, "prompt token")} cached`,
    ];
  }
}
