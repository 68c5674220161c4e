// A router's table of its engines.

import { h } from "../shell/dom.js";
import { COUNT, SHARE, written } from "./units.js";

const ROLES = { 1: "Aggregated", 2: "Prefill", 3: "Decode" };
const NUMBERS = [
  ["Running", COUNT, ({ load }) => load?.running_requests],
  ["Waiting", COUNT, ({ load }) => load?.queued_requests],
  [
    "KV in use",
    SHARE,
    ({ load }) => (load?.total_kv_blocks ? load.used_kv_blocks / load.total_kv_blocks : null),
  ],
  ["Cached blocks", COUNT, (engine) => engine.cached_blocks],
  ["Requests", COUNT, (engine) => engine.requests],
  ["Failures", COUNT, (engine) => engine.failures],
];

export class Engines {
  #count = h("span", { class: "muted small" });
  #rows = h("tbody");
  #table;
  #locked;
  #drawn = "";

  constructor(shell) {
    const headings = [
      ...["Engine", "Role", "Health"].map((name) => h("th", { scope: "col" }, name)),
      ...NUMBERS.map(([name]) => h("th", { scope: "col", class: "number" }, name)),
    ];
    this.#table = h(
      "div",
      { class: "live-scroller", role: "group", tabindex: 0, "aria-label": "The table of engines" },
      h("table", { class: "table" }, h("thead", null, h("tr", null, headings)), this.#rows),
    );
    this.#locked = shell.adminNeeded("The table of engines");
    this.element = h(
      "section",
      { class: "card live-engines", "aria-label": "Engines" },
      h("header", null, h("h3", null, "Engines"), this.#count),
      this.#table,
      this.#locked,
    );
  }

  /** Takes `Sampler.engines`. */
  draw(engines) {
    const drawn = JSON.stringify(engines);
    if (drawn === this.#drawn) return; // so that an address can be selected and copied
    this.#drawn = drawn;
    const known = Array.isArray(engines);
    this.#locked.hidden = engines !== "locked";
    this.#table.hidden = !known || engines.length === 0;
    this.#count.textContent = known
      ? `${engines.filter((each) => each.up).length} of ${engines.length} up`
      : "";
    this.#rows.replaceChildren(...(known ? engines.map(row) : []));
  }
}

function row(engine) {
  return h(
    "tr",
    null,
    h("th", { scope: "row" }, h("bdi", { class: "mono" }, engine.address)),
    h("td", null, ROLES[engine.role]),
    h(
      "td",
      null,
      h("span", { class: `badge ${engine.up ? "good" : "danger"}` }, engine.up ? "Up" : "Down"),
      engine.detail && h("bdi", { class: "live-detail muted small" }, engine.detail),
    ),
    NUMBERS.map(([, unit, value]) => h("td", { class: "number" }, written(unit, value(engine)))),
  );
}
