// An answer as its tokens, each marked by its probability.

import { h, takeKey } from "../shell/dom.js";
import { hideAlternatives, showAlternatives } from "./alternatives.js";

// The least probability of each band. A band has a colour and an underline of its own.
const BANDS = [
  { least: 0.8, name: "80% or more" },
  { least: 0.4, name: "40–80%" },
  { least: 0.1, name: "10–40%" },
  { least: 0, name: "under 10%" },
];

export function tokenLegend() {
  const sample = ({ name }, band) => h("span", { class: `token band-${band}` }, name);
  return h("p", { class: "legend" }, h("span", null, "Probability"), BANDS.map(sample));
}

export class TokenView {
  element = h("div", {
    class: "tokens",
    role: "group",
    "aria-label": "Tokens. The arrow keys show the alternatives of each.",
    onpointerover: (event) => this.#explain(event.target),
    onpointerleave: (event) => event.pointerType === "mouse" && hideAlternatives(),
    onclick: (event) => this.#explain(event.target),
    onfocusin: (event) => this.#focused(event.target),
    onfocusout: hideAlternatives,
    onkeydown: (event) => this.#step(event),
  });
  #tokensOf = new WeakMap();
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #waiting = []; // tokens that end inside a character, and share a mark with the one that ends it
  #missing = 0; // bytes of that character
  #tabStop = null;

  /** Takes elements of a reply's `logprobs.content`. */
  append(tokens, { last = false } = {}) {
    for (const token of tokens) {
      this.#waiting.push(token);
      this.#missing = token.bytes.reduce(missingAfter, this.#missing);
      if (this.#missing === 0) this.#addMark();
    }
    if (last && this.#waiting.length) this.#addMark();
  }

  #addMark() {
    const tokens = this.#waiting.splice(0);
    const text = this.#decoder.decode(Uint8Array.from(tokens.flatMap((each) => each.bytes)));
    const probability = Math.exp(tokens.reduce((sum, each) => sum + each.logprob, 0));
    const attributes = {
      class: `token band-${BANDS.findIndex(({ least }) => probability >= least)}`,
      tabindex: this.#tabStop ? -1 : 0,
      // What stands for a token that has nothing to see, such as the one that ends the answer.
      "data-sign": text === "" ? "∎" : /^[ \r]*\n/.test(text) && "↵",
    };
    const mark = this.element.appendChild(h("span", attributes, text));
    this.#tokensOf.set(mark, tokens);
    this.#tabStop ??= mark;
  }

  #explain(mark) {
    if (this.#tokensOf.has(mark)) showAlternatives(mark, this.#tokensOf.get(mark));
  }

  #focused(mark) {
    this.#tabStop.tabIndex = -1;
    this.#tabStop = mark;
    mark.tabIndex = 0;
    this.#explain(mark);
  }

  #step(event) {
    const moves = {
      ArrowLeft: event.target.previousSibling,
      ArrowRight: event.target.nextSibling,
      Home: this.element.firstChild,
      End: this.element.lastChild,
    };
    takeKey(event, moves)?.focus();
  }
}

/** How many more bytes UTF-8 expects after this one. */
function missingAfter(missing, byte) {
  if (byte >= 0xc2 && byte <= 0xf4) return byte >= 0xf0 ? 3 : byte >= 0xe0 ? 2 : 1;
  return byte >= 0x80 && byte < 0xc0 ? Math.max(0, missing - 1) : 0;
}
