// What the panel shows for each kind of server and key. A `key` names a value of a point.

import { COUNT, RATE, SECONDS, SHARE } from "./units.js";

const latency = (title, name) => ({
  title,
  note: "percentiles over 10 s",
  unit: SECONDS,
  series: [50, 90, 99].map((rank) => ({ key: name + rank, label: `p${rank}` })),
});
const chart = (title, note, unit, labels) => ({
  title,
  note,
  unit,
  series: Object.entries(labels).map(([key, label]) => ({ key, label })),
});

const GENERATED = chart("Generation", "tokens/s", RATE, { generated: "Generated" });
const PROMPTS = chart("Prompts", "tokens/s", RATE, { prompt: "All", hits: "From the cache" });
const INPUTS = chart("Inputs", "tokens/s", RATE, { prompt: "Encoded" });
const QUEUE = chart("Queue", "requests", COUNT, { running: "Running", waiting: "Waiting" });
const CACHE = chart("KV cache", "share of blocks, or of tokens", SHARE, {
  usedShare: "In use",
  cachedShare: "Cached",
  hitRate: "Hit rate",
});
const HIT_RATE = chart("Cache hits", "share of prompt tokens", SHARE, { hitRate: "Hit rate" });
const OWN_BLOCKS = chart("KV cache", "blocks", COUNT, { cachedBlocks: "Cached" });
const FIRST_TOKEN = latency("Time to first token", "firstToken");
const PER_TOKEN = latency("Time per token", "perToken");
const PER_REQUEST = latency("Time per request", "request");

const tile = (label, unit, value, note) => ({ label, unit, value, note });
const total =
  (name, what) =>
  (_, { counters }) =>
    `${COUNT.tick(counters[name])} ${what}`;

const SPEED = tile(
  "Tokens/s",
  RATE,
  (point) => point.generated,
  total("generated", "generated in all"),
);
const INPUT_SPEED = tile(
  "Tokens/s",
  RATE,
  (point) => point.prompt,
  total("prompt", "encoded in all"),
);
const RUNNING = tile(
  "Running",
  COUNT,
  (point) => point.running,
  () => "requests",
);
const WAITING = tile(
  "Waiting",
  COUNT,
  (point) => point.waiting,
  total("refused", "refused in all"),
);
const median = (label, key) =>
  tile(
    label,
    SECONDS,
    (point) => point[key],
    () => "median over 10\u00a0s",
  );
const FIRST = median("First token", "firstToken50");
const HITS = tile(
  "Cache hits",
  SHARE,
  (_, { counters }) => (counters.prompt ? counters.hits / counters.prompt : null),
  () => "of all prompt tokens",
);
const RESTARTS = tile(
  "Restarts",
  COUNT,
  (_, { counters }) => counters.restarts,
  () => "of the engine",
);

/** `whole` is false for a tenant's key. A router never restarts an engine, so it counts none. */
export function figuresFor({ encoder, router }, whole) {
  const restarts = whole && !router ? [RESTARTS] : [];
  if (encoder && whole) {
    return {
      tiles: [INPUT_SPEED, median("Request", "request50"), RUNNING, WAITING, ...restarts],
      charts: [INPUTS, PER_REQUEST, QUEUE],
    };
  }
  if (encoder) return { tiles: [INPUT_SPEED, RUNNING, WAITING], charts: [INPUTS, QUEUE] };
  return {
    tiles: [SPEED, FIRST, RUNNING, WAITING, HITS, ...restarts],
    charts: whole
      ? [GENERATED, PER_TOKEN, QUEUE, PROMPTS, FIRST_TOKEN, CACHE]
      : [GENERATED, HIT_RATE, QUEUE, PROMPTS, FIRST_TOKEN, OWN_BLOCKS],
  };
}
