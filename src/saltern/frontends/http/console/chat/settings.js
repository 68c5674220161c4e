// The model, the system prompt and the sampling controls. An empty control is not sent.

import { h } from "../shell/dom.js";
import { iconButton } from "../shell/icons.js";
import { forTab } from "../shell/storage.js";

const ALTERNATIVES = 5;
const EXACT = Number.MAX_SAFE_INTEGER;
// The server checks the ranges. The limits here are the page's own.
const NUMBERS = {
  n: { label: "Choices", min: 1, max: 8, placeholder: 1 },
  max_tokens: { label: "Max tokens" },
  temperature: { label: "Temperature", step: "any" },
  top_p: { label: "Top-p", step: "any" },
  top_k: { label: "Top-k" },
  min_p: { label: "Min-p", step: "any" },
  repetition_penalty: { label: "Repetition penalty", step: "any" },
  presence_penalty: { label: "Presence penalty", step: "any" },
  frequency_penalty: { label: "Frequency penalty", step: "any" },
  seed: { label: "Seed", min: -EXACT, max: EXACT, placeholder: "random" },
};

export class Settings {
  #api;
  #models;
  #form;

  constructor({ api, server }, close) {
    this.#api = api;
    this.#models = h(
      "select",
      { name: "model", onfocus: () => this.refreshModels() },
      h("option", { value: server.model }, server.model),
    );
    const number = ([name, { label, placeholder = "default", ...limits }]) => {
      const shown = server.defaults[name] ?? placeholder;
      return field(label, h("input", { type: "number", name, placeholder: shown, ...limits }));
    };
    this.#form = h(
      "form",
      { class: "stack", oninput: (event) => this.#changed(event.target) },
      field("Model", this.#models),
      field("System prompt", h("textarea", { name: "system", rows: 3, placeholder: "default" })),
      h(
        "label",
        { class: "check" },
        h("input", { type: "checkbox", name: "logprobs" }),
        "Token probabilities",
      ),
      h("div", { class: "numbers" }, Object.entries(NUMBERS).map(number)),
      server.thinks && field("Thinking", thinkingSelect()),
      h("p", { class: "muted small" }, "An empty field takes the model's default."),
    );
    this.element = h(
      "aside",
      { id: "settings", class: "settings", "aria-label": "Settings" },
      h(
        "header",
        null,
        h("h2", null, "Settings"),
        h("button", { class: "button quiet", onclick: () => this.#reset() }, "Reset"),
        iconButton("close", "Close settings", close),
      ),
      this.#form,
    );
    this.#restore();
  }

  get valid() {
    return this.#form.checkValidity();
  }

  /** Has the browser say what is wrong. The settings must be in view. */
  report() {
    this.#form.reportValidity();
  }

  /** Marks the control that the server refused, if `param` names one. */
  blame(param) {
    this.#form.elements.namedItem(param)?.setAttribute("aria-invalid", "true");
  }

  /** The body of a request for the next message. */
  request(messages) {
    const { model, system, logprobs, enable_thinking: thinking, ...numbers } = this.#values();
    const first = system.trim() ? [{ role: "system", content: system.toWellFormed() }] : [];
    const request = { model, messages: [...first, ...messages] };
    for (const [name, text] of Object.entries(numbers)) if (text) request[name] = Number(text);
    if (thinking) request.enable_thinking = thinking === "on";
    if (logprobs) Object.assign(request, { logprobs: true, top_logprobs: ALTERNATIVES });
    return request;
  }

  /** Adapters come and go. One that is picked stays, so that the server can say it is gone. */
  async refreshModels() {
    const listing = await this.#api.json("v1/models").catch(() => null); // sending reports it
    if (listing === null) return;
    const gone = new Map([...this.#models.options].map((option) => [option.value, option]));
    for (const { id, parent } of listing.data) {
      const text = parent ? `${id} (adapter)` : id;
      if (!gone.delete(id)) this.#models.append(h("option", { value: id }, text));
    }
    for (const option of gone.values()) if (!option.selected) option.remove();
  }

  #values() {
    return Object.fromEntries(new FormData(this.#form));
  }

  #changed(control) {
    control.removeAttribute("aria-invalid");
    const { model, ...kept } = this.#values();
    forTab.set("settings", kept);
  }

  #restore() {
    for (const [name, value] of Object.entries(forTab.get("settings") ?? {})) {
      const control = this.#form.elements.namedItem(name);
      if (control?.type === "checkbox") control.checked = true;
      else if (control) control.value = value;
    }
  }

  #reset() {
    this.#form.reset();
    for (const control of this.#form.elements) this.#changed(control);
  }
}

function field(label, control) {
  control.id = `setting-${control.name}`;
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control);
}

function thinkingSelect() {
  const option = (value) => h("option", { value }, value || "default");
  return h("select", { name: "enable_thinking" }, ["", "on", "off"].map(option));
}
