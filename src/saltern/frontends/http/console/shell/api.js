// Calls to the server that gave us this page. Paths are relative, so a proxy may add a prefix.

import { forTab } from "./storage.js";

export const ROOT = new URL("../../", import.meta.url);

export class ApiError extends Error {
  /** `status` is 0 if the server was not reached, or left in the middle of its reply. */
  constructor(status, message, param = null) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

export class Api {
  #askForKey;

  /** `askForKey` resolves once a working API key is stored. */
  constructor(askForKey) {
    this.#askForKey = askForKey;
  }

  /**
   * Options: `body` (sent as JSON, by POST), `method`, `headers`, `signal`, and `admin` to send the
   * admin key if there is one. An ordinary call that gets a 401 waits for a key, and goes again.
   */
  async fetch(path, { admin = false, ...options } = {}) {
    for (;;) {
      const key = (admin && forTab.get("admin-key")) || forTab.get("api-key");
      try {
        return await send(path, key, options);
      } catch (error) {
        if (admin || error.status !== 401) throw error;
        await this.#askForKey();
      }
    }
  }

  async text(path, options) {
    return reached((await this.fetch(path, options)).text());
  }

  async json(path, options) {
    return JSON.parse(await this.text(path, options));
  }

  /**
   * Yields each server-sent event as {event, id, data}. Leaving the loop closes the connection.
   * `onopen` is called when the server has accepted, which may be long before the first event.
   */
  async *events(path, { onopen, ...options } = {}) {
    const response = await this.fetch(path, options);
    onopen?.();
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let [rest, fields, data] = ["", {}, []];
    try {
      for (let read; !(read = await reached(reader.read())).done; ) {
        const lines = read.value.split("\n");
        lines[0] = rest + lines[0];
        rest = lines.pop();
        for (const line of lines) {
          const [, name, value] = /^([^:\r]*):? ?([^\r]*)/.exec(line);
          if (name === "data") data.push(value);
          else if (name === "event" || name === "id") fields[name] = value;
          else if (line === "" || line === "\r") {
            if (data.length) yield { event: "message", ...fields, data: data.join("\n") };
            [fields, data] = [{}, []];
          }
        }
      }
    } finally {
      reader.cancel().catch(() => {}); // a stream that has failed rejects again
    }
  }
}

/** One call with one key. Any status but success is thrown, with the server's message. */
export async function send(path, key, { body, method, signal, headers: given } = {}) {
  const headers = { ...given };
  // Not Authorization, which a proxy's own login may need. A header holds bytes, so UTF-8's go in.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  if (body !== undefined) headers["content-type"] = "application/json";
  method ??= body === undefined ? "GET" : "POST";
  const request = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await reached(fetch(new URL(path, ROOT), request));
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(response.status, message, error?.param);
}

async function reached(promise) {
  try {
    return await promise;
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ApiError(0, "The server cannot be reached.");
  }
}
