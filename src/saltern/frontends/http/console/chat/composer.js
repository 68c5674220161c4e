// Where a message is written. A message is {text, images}.

import { h } from "../shell/dom.js";
import { icon, iconButton } from "../shell/icons.js";
import { Attachments } from "./images.js";

const COMPOSING = 229; // Safari ends a composition before the keydown of the Enter that ended it
const hasTouchKeyboard = matchMedia("(pointer: coarse)"); // which has no Shift-Enter

export class Composer {
  #server;
  #busy = false;
  #attachments = new Attachments(() => this.focus());
  #problem = h("p", { class: "notice danger", role: "alert", hidden: true });
  #button = h("button", { class: "button primary square" });
  #input = h("textarea", {
    rows: 1,
    dir: "auto",
    "aria-label": "Message",
    placeholder: "Write a message",
    oninput: () => this.#fit(),
    onkeydown: (event) => this.#key(event),
    onpaste: (event) => this.#paste(event),
  });

  /** `tools` are more buttons for its bar. */
  constructor(server, { send, stop, tools }) {
    this.#server = server;
    const onsubmit = (event) => {
      event.preventDefault();
      const message = { text: this.#input.value.toWellFormed(), images: this.#attachments.images };
      if (this.#busy) stop();
      else if (message.text.trim() || message.images.length) send(message);
    };
    this.element = h(
      "form",
      { class: "composer", onsubmit },
      this.#problem,
      h(
        "div",
        { class: "composer-box" },
        this.#attachments.element,
        this.#input,
        h("div", { class: "composer-bar" }, this.#takesImages && this.#picker(), tools, this.#button),
      ),
    );
    this.setBusy(false);
  }

  get #takesImages() {
    return this.#server.modalities.includes("image");
  }

  setBusy(busy) {
    this.#busy = busy;
    this.#button.replaceChildren(icon(busy ? "stop" : "send"));
    this.#button.ariaLabel = busy ? "Stop" : "Send";
    this.#button.title = busy ? "Stop (Esc)" : "Send (Enter)";
  }

  /** Not where that would raise a keyboard over the answer. */
  focus() {
    if (!hasTouchKeyboard.matches) this.#input.focus();
  }

  clear() {
    this.#input.value = "";
    this.#attachments.clear();
    this.#fit();
  }

  /** Puts a message back, ahead of anything typed since. */
  restore({ text, images }) {
    this.#input.value = [text, this.#input.value].filter(Boolean).join("\n\n");
    for (const image of images) this.#attachments.add(image);
    this.#fit();
    this.focus();
  }

  showProblem(text) {
    this.#problem.hidden = text === "";
    this.#problem.textContent = text;
  }

  async attach(files) {
    const refusals = this.#takesImages
      ? await this.#attachments.read([...files])
      : [`${this.#server.model} takes only text.`];
    this.showProblem(refusals.join(" "));
  }

  #picker() {
    const onchange = async () => {
      await this.attach(input.files);
      input.value = ""; // or the same file could not be picked again
    };
    const attributes = { type: "file", accept: "image/*", multiple: true, hidden: true, onchange };
    const input = h("input", attributes);
    return [input, iconButton("image", "Attach images", () => input.click())];
  }

  #key(event) {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (hasTouchKeyboard.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    if (!this.#busy) this.element.requestSubmit();
  }

  #paste(event) {
    const { files, types } = event.clipboardData;
    // A word processor copies a picture of the text along with it.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.attach(files);
  }

  #fit() {
    this.#input.style.height = "auto";
    if (this.#input.value && this.#input.scrollHeight) {
      this.#input.style.height = `${this.#input.scrollHeight}px`;
    }
  }
}

/** Whether an input method has this key. */
export function isComposing(event) {
  return event.isComposing || event.keyCode === COMPOSING;
}
