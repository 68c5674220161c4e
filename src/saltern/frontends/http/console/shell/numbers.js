// How every tab writes a number.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const count = formatter({ maximumFractionDigits: 0 });
export const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(share, decimals = 1) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(decimals)}%`;
}

export function seconds(value) {
  if (value === 0) return "0";
  return value < 0.9995 ? `${short(1000 * value)} ms` : `${short(value)} s`;
}
