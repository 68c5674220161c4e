// One request, streamed into its choices.

import { ApiError } from "../shell/api.js";
import { h } from "../shell/dom.js";
import { iconButton } from "../shell/icons.js";
import { Choice } from "./choice.js";
import { Meter } from "./meter.js";
import { showSnippets } from "./snippets.js";
import { tokenLegend } from "./tokens.js";

// Usage comes with every chunk, so that a stopped answer has its figures too.
const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};
const REST_PER_DRAW = 4; // times what a draw took, so that a huge paragraph leaves the page usable

export class Answer {
  begun = false; // whether anything has arrived
  #request;
  #choices;
  #picked = 0;
  #asTokens;
  #ended = false;
  #meter = new Meter();
  #figures = h("p", { class: "figures" });
  #legend = tokenLegend();
  #frame = null;
  #restUntilMs = 0;

  /** `request` is the body without its streaming fields. */
  constructor(request, { keyNeeded, retry }) {
    const count = request.n ?? 1;
    this.#request = request;
    this.#asTokens = request.logprobs === true;
    this.#choices = Array.from({ length: count }, (_, index) => {
      return new Choice(count > 1 && this.#picker(index));
    });
    this.#legend.hidden = !this.#asTokens;
    const retryButton = iconButton("retry", "Retry", retry);
    retryButton.classList.add("if-last");
    // A form of its own makes a group of its radio buttons.
    this.element = h(
      "form",
      { class: count > 1 ? "answer several" : "answer", onsubmit: (e) => e.preventDefault() },
      h("h2", { class: "unseen" }, "Answer"),
      h("div", { class: "choices" }, this.#choices.map((choice) => choice.element)),
      this.#legend,
      h(
        "div",
        { class: "answer-foot" },
        count === 1 && this.#choices[0].copyButton,
        retryButton,
        iconButton("code", "Copy as curl or Python", () => showSnippets(request, keyNeeded)),
        request.logprobs && this.#viewSwitch(),
        this.#figures,
      ),
    );
  }

  /** The text that the conversation goes on from. */
  get text() {
    return this.#choices[this.#picked].text;
  }

  /** Resolves when the answer is whole, or `signal` has stopped it. */
  async stream(api, signal) {
    const body = { ...this.#request, ...STREAMED };
    this.#draw();
    try {
      for await (const { data } of api.events("v1/chat/completions", { body, signal })) {
        if (data === "[DONE]") return;
        this.#add(JSON.parse(data));
      }
      throw new ApiError(0, "The connection closed before the answer had ended.");
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.#ended = true;
      this.#draw();
    }
  }

  showFailure(message) {
    this.#legend.before(h("p", { class: "notice danger", role: "alert" }, message));
  }

  /** Once a later message has been answered from the picked choice, the pick stays. */
  allowPicking(allowed) {
    for (const radio of this.element.querySelectorAll("input")) radio.disabled = !allowed;
  }

  #add({ error, choices, usage }) {
    if (error) throw new ApiError(error.code, error.message);
    this.begun = true;
    for (const choice of choices) this.#choices[choice.index].add(choice);
    this.#meter.add(usage);
    this.#drawSoon();
  }

  #drawSoon() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      if (performance.now() < this.#restUntilMs) this.#drawSoon();
      else if (!this.#ended) this.#draw();
    });
  }

  #draw() {
    const startMs = performance.now();
    const view = { asTokens: this.#asTokens, ended: this.#ended };
    for (const choice of this.#choices) choice.draw(view);
    this.#figures.replaceChildren(...this.#meter.figures().map((text) => h("span", null, text)));
    this.#restUntilMs = performance.now() + REST_PER_DRAW * (performance.now() - startMs);
  }

  #picker(index) {
    const onchange = () => (this.#picked = index);
    return h(
      "label",
      null,
      h("input", { type: "radio", name: "picked", checked: index === 0, onchange }),
      `Choice ${index + 1}`,
      h("span", { class: "badge good", "aria-hidden": "true" }, "Continues the chat"),
    );
  }

  #viewSwitch() {
    const onclick = () => {
      this.#asTokens = !this.#asTokens;
      button.ariaPressed = String(this.#asTokens);
      this.#legend.hidden = !this.#asTokens;
      this.#draw();
    };
    const button = h("button", { type: "button", class: "button quiet", onclick }, "Tokens");
    button.ariaPressed = "true";
    return button;
  }
}
