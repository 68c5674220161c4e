// The Cache tab: a map of the prefix cache, its namespaces, and the means to drop them.

import { h, setText, statement } from "../shell/dom.js";
import { Details } from "./details.js";
import { evict, reset } from "./drops.js";
import { Feed } from "./feed.js";
import { Legend } from "./legend.js";
import { BlockMap } from "./map.js";
import { readPalette } from "./paint.js";
import { LEVELS } from "./words.js";

// Drawing for events takes at most a fifth of the time, however large the cache.
const LEAST_PAUSE_MS = 100;
const PAUSE_PER_DRAW = 4;

export function mount(root, shell) {
  const absence = whyNoCache(shell.server);
  if (absence === null) return new Cache(root, shell);
  root.append(absence);
  return null;
}

function whyNoCache({ router, encoder, prefix_caching: caching }) {
  if (router) {
    const advice = "Each engine has one: open the console at that engine's HTTP port.";
    return statement("A router has no cache of its own", advice);
  }
  if (encoder) {
    const reason = "It computes each input in one pass, and keeps nothing of it.";
    return statement("An encoder has no cache", reason);
  }
  if (caching) return null;
  const flag = h("code", null, "--no-enable-prefix-caching");
  const reason = ["The server runs with ", flag, ", so no block outlives its request."];
  return statement("Prefix caching is off", reason);
}

class Cache {
  #shell;
  #feed;
  #maps;
  #details;
  #legend;
  #status = h("span", { class: "badge", role: "status" });
  #message = h("p", { role: "status" });
  #page;
  #refusal = h("div");
  #palette = null;
  #shown = false;
  #outcome = ""; // of the last evict or reset
  // Hashes and a key, which outlast a snapshot.
  #chosen = null;
  #previewed = null;
  #highlighted = null;
  #timer = null;
  #frame = null;
  #pauseMs = LEAST_PAUSE_MS;

  constructor(root, shell) {
    this.#shell = shell;
    this.#feed = new Feed(
      shell.api,
      () => (this.#timer ??= setTimeout(() => this.#redraw(), this.#pauseMs)),
    );
    this.#details = new Details(shell.api);
    const choose = (block) => {
      [this.#chosen, this.#previewed] = [block?.hash ?? null, null];
      this.#redraw();
    };
    const preview = (block) => {
      this.#previewed = block?.hash ?? null;
      this.#drawDetails();
    };
    this.#maps = LEVELS.map((_, level) => new BlockMap(level, { choose, preview }));
    this.#legend = new Legend({
      evict: (namespace) => this.#report(evict(shell.api, namespace)),
      highlight: (key) => {
        this.#highlighted = key;
        this.#redraw();
      },
      redraw: () => this.#redraw(),
    });
    const resetButton = h(
      "button",
      { class: "button danger", onclick: () => this.#report(reset(shell.api)) },
      "Reset cache",
    );
    this.#page = h(
      "div",
      { class: "cache", hidden: true },
      h(
        "header",
        { class: "headline" },
        h("h2", null, "Prefix cache"),
        this.#status,
        this.#message,
        resetButton,
      ),
      h(
        "div",
        { class: "cache-maps" },
        this.#maps.map((map) => map.element),
      ),
      this.#details.element,
      this.#legend.element,
    );
    root.append(this.#page, this.#refusal);
    document.addEventListener("visibilitychange", () => this.#connect());
    new ResizeObserver(() => this.#redraw()).observe(root);
    window.addEventListener("themechange", () => {
      this.#palette = null;
      this.#redraw();
    });
  }

  show() {
    this.#shown = true;
    this.#connect();
  }

  hide() {
    [this.#shown, this.#outcome] = [false, ""];
    this.#connect();
  }

  #connect() {
    if (this.#shown && !document.hidden) this.#feed.start();
    else this.#feed.stop();
    this.#redraw();
  }

  async #report(dropping) {
    this.#outcome = (await dropping) ?? this.#outcome;
    this.#redraw();
  }

  #redraw() {
    this.#frame ??= requestAnimationFrame(() => {
      clearTimeout(this.#timer);
      this.#frame = this.#timer = null;
      const began = performance.now();
      if (this.#shown) this.#draw();
      this.#pauseMs = Math.max(LEAST_PAUSE_MS, PAUSE_PER_DRAW * (performance.now() - began));
    });
  }

  #draw() {
    const { mirror, connected, trouble, refused } = this.#feed;
    // Until the server has answered, it is not known whether this key may see the page.
    this.#page.hidden = refused || !(connected || trouble || mirror.capacities.length);
    this.#refusal.replaceChildren(refused ? this.#explain(trouble) : "");
    const whole = connected && mirror.cursor !== null;
    const status = whole ? "Live" : trouble ? "Reconnecting" : "Loading";
    setText(this.#status, status);
    this.#status.className = `badge ${whole ? "good" : "warning"}`;
    setText(this.#message, trouble?.message ?? this.#outcome);

    this.#palette ??= readPalette();
    const focus = {
      namespace: mirror.namespaces.get(this.#highlighted),
      block: mirror.blocks.get(this.#chosen),
    };
    this.#legend.draw(mirror);
    this.#drawDetails();
    for (const map of this.#maps) map.draw(mirror, this.#palette, focus);
  }

  #drawDetails() {
    const { blocks } = this.#feed.mirror;
    this.#details.draw(blocks.get(this.#previewed) ?? blocks.get(this.#chosen));
  }

  #explain({ status, message }) {
    if (status !== 401 && status !== 403) return statement("The cache cannot be shown", message);
    return this.#shell.adminNeeded("The cache map");
  }
}
