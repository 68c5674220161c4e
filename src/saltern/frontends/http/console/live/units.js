// How a quantity is written, and the least that its axis reaches up to.
// A `bare` one is written without its unit.

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 })
  .format;
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

export const COUNT = { least: 4, bare: true, whole: true, tick: short, format: whole };
export const RATE = {
  least: 4,
  bare: true,
  tick: short,
  format: (value) => (value < 10 ? short(+value.toFixed(1)) : whole(value)),
};
export const SHARE = { least: 1, tick: percent, format: percent };
export const SECONDS = { least: 0.004, tick: seconds, format: seconds };

export function written(unit, value) {
  return value === null || value === undefined ? "–" : unit.format(value);
}

export function clock(time) {
  return new Date(time).toLocaleTimeString();
}

/** From zero to a round number that is at least `most`, in at most four round steps. */
export function ticks(unit, most) {
  const top = Math.max(most, unit.least);
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const factors = unit.whole ? [1, 2, 5, 10] : [1, 2, 2.5, 5, 10];
  const step = power * factors.find((factor) => 4 * factor * power >= top * (1 - 1e-9));
  return Array.from({ length: Math.ceil(top / step - 1e-9) + 1 }, (_, index) => index * step);
}

function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${+(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
}

function seconds(value) {
  if (value === 0) return "0";
  return value < 0.9995 ? `${short(1000 * value)} ms` : `${short(value)} s`;
}
