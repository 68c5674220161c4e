// What one answer of /metrics and one of /health say, in the panel's terms.

import { parseMetrics, parseNumber } from "./prometheus.js";

/** A tenant's key gets only its own series, and none at all before its first request. */
export function readMetrics(text) {
  const whole = /(^|\n)saltern_engine_up\{/.test(text);
  const prefix = whole ? "saltern_" : "saltern_tenant_";
  const series = parseMetrics(text, (name) => name.startsWith("saltern_tenant_") !== whole);
  const samples = (name) => series.get(prefix + name) ?? [];
  const value = (name) => samples(name)[0]?.value ?? 0;
  const buckets = (name) =>
    new Map(
      samples(`${name}_bucket`).map((each) => [parseNumber(each.labels.get("le")), each.value]),
    );
  return {
    whole,
    tenant: samples("num_requests_running")[0]?.labels.get("tenant") ?? null,
    running: value("num_requests_running"),
    waiting: value("num_requests_waiting"),
    blocks: value("kv_cache_blocks"),
    usedShare: value("kv_cache_usage_perc"),
    cachedBlocks: value("kv_cache_cached_blocks"),
    counters: {
      prompt: value("prompt_tokens_total"),
      hits: value("prefix_cache_hits_total"),
      generated: value("generation_tokens_total"),
      refused: value("requests_refused_total"),
      restarts: value("engine_restarts_total"),
    },
    firstToken: buckets("time_to_first_token_seconds"),
    perToken: buckets("inter_token_latency_seconds"),
    request: buckets("e2e_request_latency_seconds"),
  };
}

// /health gives the cause of a 503 only in words.
const CAUSES = [
  [/^The engine is stuck/, "stuck"],
  [/^The engine is restarting/, "restarting"],
  [/^The server is (shutting down|draining)/, "stopping"],
  [/(loading|waiting for an engine)\.$/, "loading"],
];

export function readHealth({ status }) {
  return { state: status === "sleeping" ? "asleep" : "healthy", message: "" };
}

export function readFailure({ status, message }) {
  if (status !== 503) return { state: "unreachable", message };
  return { state: CAUSES.find(([words]) => words.test(message))?.[1] ?? "unhealthy", message };
}
