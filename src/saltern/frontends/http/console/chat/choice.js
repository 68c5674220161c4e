// One of an answer's choices: what has arrived of it, and how much of that is drawn.

import { Markdown } from "../markdown/markdown.js";
import { copyButton } from "../shell/copy.js";
import { h } from "../shell/dom.js";
import { TokenView } from "./tokens.js";

export class Choice {
  text = "";
  finishReason = null;
  #undrawn = { text: "", reasoning: "", tokens: [] };
  #markdown = new Markdown();
  #reasoning = new Markdown();
  #tokens = new TokenView();
  #fold = h(
    "details",
    { class: "reasoning", hidden: true },
    h("summary", null, "Reasoning"),
    this.#reasoning.element,
  );
  #formatted = h("div", null, this.#fold, this.#markdown.element);
  #note = h("p", { class: "choice-note", hidden: true });

  /** `picker` is the label of its radio button, if it is one of several. */
  constructor(picker) {
    this.copyButton = copyButton("Copy answer", () => this.text);
    this.element = h(
      "div",
      { class: picker ? "choice card" : "choice" },
      picker && h("div", { class: "choice-head" }, picker, this.copyButton),
      this.#formatted,
      this.#tokens.element,
      this.#note,
    );
  }

  /** Takes an element of a chunk's `choices`. */
  add({ delta, logprobs, finish_reason }) {
    this.text += delta.content ?? "";
    this.#undrawn.text += delta.content ?? "";
    this.#undrawn.reasoning += delta.reasoning ?? "";
    for (const token of logprobs?.content ?? []) this.#undrawn.tokens.push(token);
    this.finishReason ??= finish_reason;
  }

  /** `ended` says that no more will come, finished or not. */
  draw({ asTokens, ended }) {
    const { text, reasoning, tokens } = this.#undrawn;
    const last = ended || this.finishReason !== null;
    this.#undrawn = { text: "", reasoning: "", tokens };
    if (reasoning) this.#fold.hidden = false;
    if (reasoning || last) this.#reasoning.append(reasoning, { last });
    if (text || last) this.#markdown.append(text, { last });
    if (asTokens) this.#tokens.append(tokens.splice(0), { last });
    this.#formatted.hidden = asTokens;
    this.#tokens.element.hidden = !asTokens;
    this.element.classList.toggle("writing", !last);
    this.#note.textContent = last ? this.#ending() : "";
    this.#note.hidden = this.#note.textContent === "";
  }

  #ending() {
    if (this.finishReason === "length") return "Cut off at the token limit.";
    if (this.finishReason !== "stop") return "Stopped.";
    return this.text.trim() === "" ? "The answer is empty." : "";
  }
}
