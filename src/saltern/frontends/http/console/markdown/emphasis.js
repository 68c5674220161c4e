// Pairs runs of *, _ and ~ by CommonMark's rules.

import { h } from "../shell/dom.js";

// These bound the search for an opener, and with it the depth of the elements.
const MAX_OPENERS = 32;
const MAX_RUN = 6;
const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;

export class Run {
  constructor(text, start, end) {
    this.mark = text[start];
    this.length = this.left = end - start;
    const before = [...text.slice(Math.max(0, start - 2), start)].at(-1) ?? " ";
    const after = [...text.slice(end, end + 2)][0] ?? " ";
    const [leads, trails] = [flanks(after, before), flanks(before, after)];
    const usable = this.mark === "~" ? this.length === 2 : this.length <= MAX_RUN;
    const inWords = this.mark !== "_";
    this.opens = usable && leads && (inWords || !trails || PUNCTUATION.test(before));
    this.closes = usable && trails && (inWords || !leads || PUNCTUATION.test(after));
  }

  pairsWith(closer) {
    if (this.mark !== closer.mark) return false;
    const ambiguous = this.closes || closer.opens;
    return !ambiguous || (this.length + closer.length) % 3 !== 0 || this.length % 3 === 0;
  }
}

function flanks(inner, outer) {
  if (SPACE.test(inner)) return false;
  return !PUNCTUATION.test(inner) || SPACE.test(outer) || PUNCTUATION.test(outer);
}

/** Takes strings, elements and runs, and gives strings and elements. */
export function emphasize(pieces) {
  const out = [];
  const openers = []; // indexes of runs in `out`
  for (const piece of pieces) {
    if (piece instanceof Run) {
      if (piece.closes) close(piece, out, openers);
      if (piece.opens && piece.left) openers.push(out.length);
      if (openers.length > MAX_OPENERS) openers.shift();
    }
    out.push(piece);
  }
  return spelled(out);
}

function close(closer, out, openers) {
  while (closer.left) {
    const found = openers.findLastIndex((index) => out[index].pairsWith(closer));
    if (found < 0) return;
    const opener = out[openers[found]];
    const used = Math.min(2, opener.left, closer.left);
    const tag = closer.mark === "~" ? "s" : used === 2 ? "strong" : "em";
    out.push(h(tag, null, spelled(out.splice(openers[found] + 1))));
    opener.left -= used;
    closer.left -= used;
    openers.length = opener.left ? found + 1 : found;
  }
}

/** What is left of each run is text, and text that adjoins is one string. */
function spelled(pieces) {
  const out = [];
  for (const each of pieces) {
    const piece = each instanceof Run ? each.mark.repeat(each.left) : each;
    if (typeof piece === "string" && typeof out.at(-1) === "string") out[out.length - 1] += piece;
    else if (piece !== "") out.push(piece);
  }
  return out;
}
