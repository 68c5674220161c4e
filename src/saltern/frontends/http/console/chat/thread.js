// The conversation so far: each turn is a message and its answer. It scrolls with new text.

import { h } from "../shell/dom.js";
import { iconButton } from "../shell/icons.js";
import { thumbnail } from "./images.js";

const AT_END_PX = 8;

export class Thread {
  #turns = [];
  #list = h("div", { class: "turns" });
  #welcome;
  #edit;
  #following = true;

  constructor(welcome, { edit }) {
    this.#welcome = welcome;
    this.#edit = edit;
    this.element = h("div", { class: "thread" }, welcome, this.#list);
    this.#follow();
  }

  get last() {
    return this.#turns.at(-1);
  }

  /** The messages that ask for an answer to the last turn. */
  messages() {
    return this.#turns.flatMap((turn) => [
      { role: "user", content: content(turn.message) },
      ...(turn === this.last ? [] : [{ role: "assistant", content: turn.answer.text }]),
    ]);
  }

  push(message) {
    const editButton = iconButton("edit", "Edit message", this.#edit);
    editButton.classList.add("if-last");
    const bubble = h(
      "div",
      { class: "bubble" },
      message.images.map(thumbnail),
      h("p", { dir: "auto" }, message.text),
    );
    const question = h("div", { class: "question" }, editButton, bubble);
    const element = h("article", { class: "turn" }, h("h2", { class: "unseen" }, "You"), question);
    this.last?.answer.allowPicking(false);
    this.#turns.push({ message, answer: null, element });
    this.#list.append(element);
    this.#welcome.hidden = true;
  }

  /** Gives the last turn this answer, in place of any other. */
  setAnswer(answer) {
    this.last.answer?.element.remove();
    this.last.answer = answer;
    this.last.element.append(answer.element);
    this.#following = true;
  }

  /** Takes the last turn away, and returns its message. */
  pop() {
    const { message, element } = this.#turns.pop();
    element.remove();
    this.last?.answer.allowPicking(true);
    this.#welcome.hidden = this.last !== undefined;
    return message;
  }

  clear() {
    while (this.last) this.pop();
  }

  /** Stays at the end until the user scrolls up, and again once they are back. */
  #follow() {
    const frame = this.element;
    let top = 0;
    frame.addEventListener("scroll", () => {
      const atEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < AT_END_PX;
      if (atEnd || frame.scrollTop < top) this.#following = atEnd;
      top = frame.scrollTop;
    });
    const observer = new ResizeObserver(() => {
      if (this.#following && this.last) frame.scrollTop = frame.scrollHeight;
    });
    observer.observe(this.#list);
    observer.observe(frame);
  }
}

function content({ text, images }) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}
