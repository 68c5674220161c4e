// Keeps a mirror in step with the server's stream of events, across every break in it.

import { pause } from "../shell/pause.js";
import { Mirror, OutOfStep, parseEvent } from "./mirror.js";

const RETRY_MS = 1000;
const BUSY_MS = 12; // then the page gets a turn, however fast a snapshot comes

export class Feed {
  mirror = new Mirror();
  connected = false;
  /** Why the stream last ended, as an ApiError has it. */
  trouble = null;
  #api;
  #changed;
  #run = null;

  constructor(api, changed) {
    this.#api = api;
    this.#changed = changed;
  }

  /** Whether the server has said no, so that trying again is of no use. */
  get refused() {
    return this.trouble !== null && [400, 401, 403, 404].includes(this.trouble.status);
  }

  /** It goes on from where it was stopped, if the server still has the events since. */
  async start() {
    this.stop();
    const { signal } = (this.#run = new AbortController());
    while (!signal.aborted) {
      const trouble = await this.#follow(signal);
      if (signal.aborted) return;
      [this.connected, this.trouble] = [false, trouble];
      if (this.refused) this.mirror = new Mirror(); // it is no longer this user's to see
      this.#changed();
      if (this.refused) return;
      await pause(RETRY_MS);
    }
  }

  stop() {
    this.#run?.abort();
    [this.connected, this.trouble] = [false, null];
  }

  async #follow(signal) {
    const { cursor } = this.mirror;
    const headers = cursor === null ? {} : { "last-event-id": cursor };
    const onopen = () => {
      [this.connected, this.trouble] = [true, null];
      this.#changed();
    };
    const events = this.#api.events("kv_cache_events/stream", {
      admin: true,
      headers,
      signal,
      onopen,
    });
    try {
      let rested = performance.now();
      for await (const { id, data } of events) {
        if (signal.aborted) break;
        const event = parseEvent(data);
        if (event.error) return { status: 503, message: event.error.message };
        this.mirror.apply(event, id);
        this.#changed();
        if (performance.now() - rested > BUSY_MS) {
          await pause(0);
          rested = performance.now();
        }
      }
      return { status: 0, message: "The stream has ended." };
    } catch (error) {
      return error instanceof OutOfStep
        ? { status: 0, message: "Some events were missed." }
        : error;
    }
  }
}
