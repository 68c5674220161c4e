// The map of one level of the cache, in which the pointer or the arrow keys choose a block.

import { announce, h, takeKey } from "../shell/dom.js";
import { count, counted } from "../shell/numbers.js";
import { Layout } from "./layout.js";
import { paint } from "./paint.js";
import { LEVELS, namespaceText } from "./words.js";

const HEIGHT = 340; // of all levels together, so that the legend stays in sight

export class BlockMap {
  #level;
  #choose;
  #canvas;
  #usage = h("span", { class: "muted small number" });
  #meter = h("div", { class: "cache-meter" });
  #layout = null;
  #mirror = null;
  #chosen = null;

  /** Both are called with a block or null: `preview` while the mouse passes over. */
  constructor(level, { choose, preview }) {
    this.#level = level;
    this.#choose = choose;
    this.#canvas = h("canvas", {
      role: "img",
      tabindex: 0,
      "aria-description": "The arrow keys choose a block. The table of namespaces has the counts.",
      onclick: (event) => choose(this.#blockUnder(event)),
      onpointermove: (event) => event.pointerType === "mouse" && preview(this.#blockUnder(event)),
      onpointerleave: () => preview(null),
      onkeydown: (event) => this.#step(event),
    });
    this.element = h(
      "section",
      { class: "card cache-level", "aria-label": LEVELS[level] },
      h("header", null, h("h3", null, LEVELS[level]), this.#usage),
      this.#meter,
      this.#canvas,
    );
  }

  draw(mirror, palette, focus) {
    this.element.hidden = this.#level >= mirror.capacities.length;
    if (this.element.hidden) return;
    const width = Math.floor(this.#canvas.clientWidth * devicePixelRatio);
    if (width === 0) return;
    [this.#mirror, this.#chosen] = [mirror, focus.block];
    const height = (HEIGHT * devicePixelRatio) / mirror.capacities.length;
    this.#layout = new Layout(mirror, this.#level).fit(width, height, devicePixelRatio);
    const { used, capacity } = this.#layout;
    this.#canvas.width = width;
    paint(this.#canvas, this.#layout, palette, focus);
    this.#usage.textContent = `${count(used)} of ${counted(capacity, "block")}`;
    this.#meter.style.setProperty("--share", used / capacity);
    if (document.activeElement !== this.#canvas) {
      this.#canvas.ariaLabel = `${LEVELS[this.#level]}: a map of ${counted(used, "block")}`;
    }
  }

  #blockUnder({ offsetX, offsetY }) {
    const scale = this.#canvas.width / this.#canvas.clientWidth;
    return this.#alive(this.#layout?.blocks[this.#layout.cellAt(offsetX * scale, offsetY * scale)]);
  }

  /** Events may have come since the map was drawn. */
  #alive(block) {
    return (block && this.#mirror.blocks.get(block.hash)) ?? null;
  }

  #step(event) {
    if (event.key === "Escape") return this.#choose(null);
    const { blocks, columns, runs } = this.#layout;
    const at = blocks.indexOf(this.#chosen);
    const moves = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      ArrowUp: at - columns,
      ArrowDown: at < 0 ? 0 : at + columns,
      PageUp: runs.findLast((run) => run.start < at)?.start ?? 0,
      PageDown: runs.find((run) => run.start > at)?.start ?? at,
      Home: 0,
      End: blocks.length - 1,
    };
    const move = takeKey(event, moves);
    if (move === null) return;
    const block = this.#alive(blocks[Math.max(0, Math.min(blocks.length - 1, move))]);
    if (block === null) return;
    this.#choose((this.#chosen = block));
    announce(`Block ${block.depth + 1} of a prefix of ${namespaceText(block.namespace)}`);
  }
}
