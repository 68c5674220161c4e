// The Chat tab: sends, stops, retries and edits.

import { announce, h } from "../shell/dom.js";
import { icon } from "../shell/icons.js";
import { hideAlternatives } from "./alternatives.js";
import { Answer } from "./answer.js";
import { Composer, isComposing } from "./composer.js";
import { Settings } from "./settings.js";
import { Thread } from "./thread.js";
import { cannotChat, welcome } from "./welcome.js";

const settingsFitBeside = matchMedia("(min-width: 1000px)"); // as in panel.css

export function mount(root, shell) {
  const statement = cannotChat(shell.server);
  if (statement === null) return new Chat(root, shell);
  root.append(statement);
  return null;
}

class Chat {
  #root;
  #shell;
  #thread;
  #composer;
  #settings;
  #settingsButton;
  #column;
  #running = null; // the AbortController of the answer that is streaming

  constructor(root, shell) {
    this.#root = root;
    this.#shell = shell;
    const send = (message) => this.#send(message);
    this.#thread = new Thread(welcome(shell.server, send), { edit: () => this.#edit() });
    this.#settings = new Settings(shell, () => this.#toggleSettings());
    this.#settingsButton = toolButton("sliders", "Settings", () => this.#toggleSettings());
    this.#settingsButton.setAttribute("aria-controls", this.#settings.element.id);
    this.#composer = new Composer(shell.server, {
      send: (message) => this.#send(message, () => this.#composer.clear()),
      stop: () => this.#running.abort(),
      tools: [toolButton("plus", "New chat", () => this.#startOver()), this.#settingsButton],
    });
    this.#column = h("div", { class: "chat" }, this.#thread.element, this.#composer.element);
    root.append(this.#column, this.#settings.element);

    this.#showSettings(settingsFitBeside.matches);
    settingsFitBeside.addEventListener("change", ({ matches }) => this.#showSettings(matches));
    document.addEventListener("keydown", (event) => this.#escape(event));
    // Left to the browser, a dropped file would replace the page.
    for (const type of ["dragover", "drop"]) {
      root.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (type === "drop") this.#composer.attach(event.dataTransfer.files);
      });
    }
  }

  show() {
    this.#settings.refreshModels();
    if (document.activeElement.role !== "tab") this.#composer.focus();
  }

  hide() {
    hideAlternatives();
  }

  /** A message that gets no answer at all goes back to the composer. */
  async #send(message, taken) {
    if (!this.#canAsk()) return;
    taken?.();
    this.#thread.push(message);
    if (!(await this.#ask())) this.#composer.restore(this.#thread.pop());
  }

  async #retry() {
    if (!this.#canAsk()) return;
    const previous = this.#thread.last.answer;
    if (!(await this.#ask())) this.#thread.setAnswer(previous);
  }

  #edit() {
    this.#composer.restore(this.#thread.pop());
  }

  #startOver() {
    this.#running?.abort();
    this.#thread.clear();
    this.#composer.showProblem("");
    this.#composer.focus();
  }

  #canAsk() {
    if (this.#settings.valid) return this.#running === null;
    this.#showSettings(true);
    this.#settings.report();
    return false;
  }

  /** Answers the last turn. Resolves to false if the request failed before its first token. */
  async #ask() {
    const { api, server } = this.#shell;
    const request = this.#settings.request(this.#thread.messages());
    const answer = new Answer(request, { keyNeeded: server.key_needed, retry: () => this.#retry() });
    hideAlternatives();
    this.#thread.setAnswer(answer);
    this.#composer.showProblem("");
    this.#composer.focus();
    this.#setRunning(new AbortController());
    try {
      await answer.stream(api, this.#running.signal);
      announce(this.#running.signal.aborted ? "Stopped." : answer.text);
      return true;
    } catch (error) {
      if (answer.begun) answer.showFailure(error.message);
      else this.#composer.showProblem(error.message);
      this.#settings.blame(error.param);
      return answer.begun;
    } finally {
      this.#setRunning(null);
    }
  }

  #setRunning(controller) {
    this.#running = controller;
    this.#composer.setBusy(controller !== null);
    this.#thread.element.ariaBusy = String(controller !== null);
  }

  #escape(event) {
    if (event.key !== "Escape" || isComposing(event)) return;
    if (this.#root.hidden || document.querySelector("dialog[open]")) return;
    if (this.#column.inert) this.#toggleSettings();
    else this.#running?.abort();
  }

  #toggleSettings() {
    const { element } = this.#settings;
    this.#showSettings(element.hidden);
    (element.hidden ? this.#settingsButton : element.querySelector(".square")).focus();
  }

  #showSettings(shown) {
    this.#settings.element.hidden = !shown;
    this.#settingsButton.ariaExpanded = String(shown);
    this.#column.inert = shown && !settingsFitBeside.matches; // they cover it
  }
}

function toolButton(name, label, onclick) {
  return h("button", { type: "button", class: "button quiet", onclick }, icon(name), label);
}
