// How the panel names things. A name is always in quotes, and so never looks like its absence.

import { h } from "../shell/dom.js";
import { literal, quoted } from "../shell/literal.js";

export const LEVELS = ["Memory", "Disk"];
export const BRIEF = 40; // characters of a name, where there is no room for all 1,024

/** `kind` is "tenant" or "salt". */
export function name(kind, text, most) {
  return text === null ? h("i", { class: "muted" }, `no ${kind}`) : literal(text, most);
}

export function namespaceText({ tenant, salt }) {
  const part = (kind, text) => (text === null ? `no ${kind}` : `${kind} ${quoted(text, BRIEF)}`);
  return `${part("tenant", tenant)}, ${part("salt", salt)}`;
}

export function swatch({ colour }) {
  return h("span", { class: "cache-swatch", style: { background: `var(--cache-${colour})` } });
}

/** A list of `[term, description]`, less those that are false. */
export function facts(...pairs) {
  const items = pairs
    .filter(Boolean)
    .map(([term, value]) => [h("dt", null, term), h("dd", null, value)]);
  return h("dl", { class: "cache-facts" }, items);
}
