// Reads Prometheus's text format.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

/** Each series name that is `wanted`, with its `{labels, value}` samples. */
export function parseMetrics(text, wanted = () => true) {
  const series = new Map();
  // Only a line feed ends a line: a label may hold a bare carriage return or U+2028.
  for (const line of text.split("\n")) {
    const [, name, labels = "", value] = SAMPLE.exec(line) ?? [];
    if (name === undefined || !wanted(name)) continue;
    if (!series.has(name)) series.set(name, []);
    series.get(name).push({ labels: parseLabels(labels), value: parseNumber(value) });
  }
  return series;
}

export function parseNumber(text) {
  return Number(text.replace("Inf", "Infinity"));
}

function parseLabels(text) {
  const unescaped = (value) => value.replace(/\\(.)/gs, (_, next) => (next === "n" ? "\n" : next));
  return new Map(Array.from(text.matchAll(LABEL), ([, name, value]) => [name, unescaped(value)]));
}
