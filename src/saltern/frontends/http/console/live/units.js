// How a quantity is written, and the least that its axis reaches up to.
// A `bare` one is written without its unit.

import { count, percent, seconds, short } from "../shell/numbers.js";

export const COUNT = { least: 4, bare: true, whole: true, tick: short, format: count };
export const RATE = {
  least: 4,
  bare: true,
  tick: short,
  format: (value) => (value < 10 ? short(+value.toFixed(1)) : count(value)),
};
export const SHARE = { least: 1, tick: share, format: share };
export const SECONDS = { least: 0.004, tick: seconds, format: seconds };

export function written(unit, value) {
  return value === null || value === undefined ? "–" : unit.format(value);
}

export function clock(time) {
  return new Date(time).toLocaleTimeString();
}

function share(value) {
  return percent(value, value > 0 && value < 0.1 ? 1 : 0);
}

/** From zero to a round number that is at least `most`, in at most four round steps. */
export function ticks(unit, most) {
  const top = Math.max(most, unit.least);
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const factors = unit.whole ? [1, 2, 5, 10] : [1, 2, 2.5, 5, 10];
  const step = power * factors.find((factor) => 4 * factor * power >= top * (1 - 1e-9));
  return Array.from({ length: Math.ceil(top / step - 1e-9) + 1 }, (_, index) => index * step);
}
