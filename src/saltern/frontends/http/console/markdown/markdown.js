// Markdown that arrives in pieces. A finished line is parsed once, and a finished block is never
// touched again, so a piece costs no more than the line and the paragraph that it ends in.

import { h } from "../shell/dom.js";
import { Blocks } from "./blocks.js";

// So far the line may become a list item, a rule or a fence. Shown now, it would flicker.
const UNDECIDED = /^[-=*_+#>`~|:.)\d\s]*$/;

export class Markdown {
  element = h("div", { class: "markdown" });
  #blocks = new Blocks(this.element);
  #unfinished = "";
  #takeBack = null;

  append(text, { last = false } = {}) {
    this.#takeBack?.();
    this.#takeBack = null;
    const lines = text.replaceAll("\r", "").split("\n");
    lines[0] = this.#unfinished + lines[0];
    this.#unfinished = lines.pop();
    for (const line of lines) this.#blocks.add(line);
    if (last ? this.#unfinished !== "" : !UNDECIDED.test(this.#unfinished)) {
      this.#takeBack = this.#blocks.attempt(this.#unfinished);
    }
    this.#blocks.drawParagraph();
  }
}
