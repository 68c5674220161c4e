// Turns readings of ever-rising counters into points on a time axis, and keeps the latest.

export const KEEP_MS = 15 * 60_000;

/** Percentiles and the hit rate look back this far, since one second holds too few requests. */
export const WINDOW_MS = 10_000;

export class History {
  /** Oldest first. A point with `joined` false starts a new line. A value may be null. */
  points = [];
  #recent = []; // an unbroken run of readings, back to the start of the window
  #last = null; // which may lie before a gap

  get reading() {
    return this.#last;
  }

  /** `reading` is null if the server gave none. */
  add(time, state, reading) {
    if (time <= this.points.at(-1)?.time) this.#clear(); // the clock was set back
    if (reading && this.#last && !sameView(this.#last, reading)) this.#clear();
    const last = this.#last;
    const reset = reading && last && hasFallen(last, reading);
    if (!reading || reset) this.interrupt();
    const point = { time, state, joined: this.#recent.length > 0, restarts: 0 };
    if (reading) {
      if (last && !reset) point.restarts = reading.counters.restarts - last.counters.restarts;
      this.#recent.push({ time, ...reading });
      while (this.#recent.length > 2 && this.#recent[1].time <= time - WINDOW_MS)
        this.#recent.shift();
      Object.assign(point, levels(reading), point.joined ? changes(this.#recent) : {});
      this.#last = reading;
    }
    this.points.push(point);
    this.points.splice(
      0,
      this.points.findIndex((each) => each.time >= time - KEEP_MS),
    );
  }

  /** Nothing is known of the time until the next reading, so no rate may span it. */
  interrupt() {
    this.#recent = [];
  }

  #clear() {
    this.points = [];
    this.#last = null;
    this.interrupt();
  }
}

/** As Prometheus's histogram_quantile, for the values that came between two readings. */
export function percentile(share, before, after) {
  const since = (bound) => after.get(bound) - (before.get(bound) ?? 0);
  const rank = share * since(Infinity);
  if (!(rank > 0)) return null;
  let [lower, below] = [0, 0];
  for (const bound of after.keys()) {
    if (bound === Infinity) break;
    const count = since(bound);
    if (count >= rank) return lower + ((bound - lower) * (rank - below)) / (count - below);
    [lower, below] = [bound, count];
  }
  return lower;
}

/** Another key sees other series. A tenant has no name in them until its first request. */
function sameView(before, after) {
  return (
    before.whole === after.whole &&
    (before.tenant ?? after.tenant) === (after.tenant ?? before.tenant)
  );
}

function hasFallen(before, after) {
  return Object.entries(before.counters).some(([name, count]) => after.counters[name] < count);
}

function levels({ running, waiting, blocks, usedShare, cachedBlocks }) {
  const shares = blocks ? { usedShare, cachedShare: cachedBlocks / blocks } : {};
  return { running, waiting, cachedBlocks, ...shares };
}

function changes(recent) {
  const [oldest, previous, latest] = [recent[0], recent.at(-2), recent.at(-1)];
  const rise = (name, since) => latest.counters[name] - since.counters[name];
  const rate = (name) => (1000 * rise(name, previous)) / (latest.time - previous.time);
  const prompted = rise("prompt", oldest);
  const values = {
    generated: rate("generated"),
    prompt: rate("prompt"),
    hits: rate("hits"),
    hitRate: prompted ? Math.min(1, rise("hits", oldest) / prompted) : null,
  };
  for (const name of ["firstToken", "perToken", "request"]) {
    for (const rank of [50, 90, 99]) {
      values[name + rank] = percentile(rank / 100, oldest[name], latest[name]);
    }
  }
  return values;
}
