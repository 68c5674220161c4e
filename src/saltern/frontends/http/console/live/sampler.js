// Asks the server how it is, about once a second, for as long as the page can be seen.
// These routes never wait for the engine, count in no metric, and are logged only when debugging.

import { pause } from "../shell/pause.js";
import { History } from "./history.js";
import { readFailure, readHealth, readMetrics } from "./reading.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;
// Thousands of tenants make /metrics long and costly, so a long one is asked for less often.
const CHARACTERS_PER_MS = 400;

export class Sampler {
  history = new History();
  health = null;
  /** On a router, the entries of /nodes/status, or "locked" without the admin key. */
  engines = null;
  /** Whether to ask a router for its engines, which have no history to keep. */
  wantsEngines = false;
  #api;
  #changed;
  #run = null;

  constructor(api, changed) {
    this.#api = api;
    this.#changed = changed;
    document.addEventListener("visibilitychange", () => this.#restart());
    this.#restart();
  }

  #restart() {
    this.#run?.abort();
    this.history.interrupt();
    this.#run = document.hidden ? null : new AbortController();
    if (this.#run) this.#loop(this.#run.signal);
  }

  async #loop(stop) {
    while (!stop.aborted) {
      const pauseMs = await this.#sample(stop);
      const due = Date.now() + pauseMs;
      await pause(pauseMs);
      if (Date.now() > due + PATIENCE_MS) this.history.interrupt(); // the machine has slept
    }
  }

  /** Returns the time to wait before the next. */
  async #sample(stop) {
    const options = {
      admin: true,
      signal: AbortSignal.any([stop, AbortSignal.timeout(PATIENCE_MS)]),
    };
    const [health, metrics, engines] = await Promise.all([
      this.#api.json("health", options).then(readHealth, readFailure),
      this.#metrics(options),
      this.wantsEngines ? this.#engines(options) : this.engines,
    ]);
    if (stop.aborted) return 0;
    this.health = health;
    this.engines = engines;
    this.history.add(
      metrics?.time ?? Date.now(),
      health.state,
      metrics && readMetrics(metrics.text),
    );
    this.#changed();
    return Math.max(PERIOD_MS, (metrics?.text.length ?? 0) / CHARACTERS_PER_MS);
  }

  async #metrics(options) {
    const asked = Date.now();
    try {
      const text = await this.#api.text("metrics", options).catch((error) => {
        if (error.status !== 401) throw error;
        return this.#api.text("metrics", { ...options, admin: false }); // which asks for a key
      });
      // The counters were read somewhere in between. The middle bounds the error of a rate.
      return { text, time: (asked + Date.now()) / 2 };
    } catch {
      return null; // /health says why
    }
  }

  async #engines(options) {
    try {
      return Object.values(await this.#api.json("nodes/status", options));
    } catch (error) {
      return error.status === 401 || error.status === 403 ? "locked" : null;
    }
  }
}
