// Shows a name that somebody else chose, so that no two names look alike and none upsets the page.

import { h } from "./dom.js";

// Controls, direction marks and all else that is not drawn, but for the plain space.
const UNSEEN = /["\\]|(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;
const SHORT = { '"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** As a string in source code. Past `most` characters, its middle is left out. */
export function quoted(text, most = Infinity) {
  const characters = [...text];
  if (characters.length <= most) return `"${escaped(text)}"`;
  const ends = [characters.slice(0, most / 2), characters.slice(-most / 2)];
  return ends.map((end) => `"${escaped(end.join(""))}"`).join("…");
}

export function literal(text, most) {
  return h("bdi", { class: "literal", dir: "ltr" }, quoted(text, most));
}

function escaped(text) {
  return text.replace(UNSEEN, (each) => SHORT[each] ?? `\\u{${each.codePointAt(0).toString(16)}}`);
}
