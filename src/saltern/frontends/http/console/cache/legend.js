// The table of namespaces, the largest first. It is the map's legend, and its text alternative.

import { h } from "../shell/dom.js";
import { count } from "../shell/numbers.js";
import { BRIEF, name, namespaceText, swatch } from "./words.js";

const PAGE = 50;

export class Legend {
  #actions;
  #total = h("span", { class: "muted small number" });
  #filter = h("input", {
    type: "search",
    placeholder: "Find a tenant or salt",
    "aria-label": "Find a tenant or salt",
  });
  #body = h("tbody");
  #table;
  #none = h("p", { class: "cache-none muted" });
  #more = h("button", { class: "button quiet" });
  #rows = new Map(); // by the namespace's key
  #limit = PAGE;

  /** `actions` has `evict(namespace)`, `highlight(key or null)` and `redraw()`. */
  constructor(actions) {
    this.#actions = actions;
    const limitTo = (limit) => {
      this.#limit = limit;
      actions.redraw();
    };
    this.#filter.addEventListener("input", () => limitTo(PAGE));
    this.#more.addEventListener("click", () => limitTo(this.#limit + PAGE));
    for (const type of ["pointerleave", "focusout"]) {
      this.#body.addEventListener(type, () => actions.highlight(null));
    }
    const heading = (text, classes) => h("th", { scope: "col", class: classes }, text);
    const headings = [
      heading("Tenant"),
      heading("Salt"),
      heading("Blocks", "number"),
      heading("Disk only", "number cache-disk"),
      heading("Share", "cache-share"),
      heading(h("span", { class: "unseen" }, "Action"), "cache-action"),
    ];
    this.#table = h(
      "table",
      { class: "table" },
      h("thead", null, h("tr", null, headings)),
      this.#body,
    );
    this.element = h(
      "section",
      { class: "card cache-legend", "aria-label": "Namespaces", tabindex: -1 },
      h("header", null, h("h3", null, "Namespaces"), this.#total, this.#filter),
      this.#table,
      this.#none,
      this.#more,
    );
  }

  draw(mirror) {
    const wanted = this.#filter.value.toLowerCase();
    const holds = (text) => text?.toLowerCase().includes(wanted);
    const found = [...mirror.namespaces.values()]
      .filter(({ tenant, salt }) => !wanted || holds(tenant) || holds(salt))
      .sort((a, b) => b.size - a.size);
    this.#arrange(found.slice(0, this.#limit), mirror);
    for (const [key, row] of this.#rows) row.update(mirror.namespaces.get(key), mirror.blocks.size);

    const left = found.length - this.#rows.size;
    this.#total.textContent = count(mirror.namespaces.size);
    this.#table.classList.toggle("with-disk", mirror.capacities.length > 1);
    this.#table.hidden = this.#rows.size === 0;
    this.#none.hidden = this.#rows.size > 0;
    this.#none.textContent = mirror.namespaces.size
      ? "No tenant or salt holds that text."
      : "Nothing is cached yet. Blocks appear here as requests fill them.";
    this.#more.hidden = left <= 0;
    this.#more.textContent = `Show more (${count(left)} left)`;
  }

  /** Rows keep their order under the pointer or the focus, so that no button slips away. */
  #arrange(largest, mirror) {
    const held = this.#body.matches(":hover, :focus-within") && !this.#filter.matches(":focus");
    const keys = new Set(largest.map(({ key }) => key));
    for (const [key, { element }] of this.#rows) {
      if (keys.has(key) || (held && mirror.namespaces.has(key))) continue;
      if (element.contains(document.activeElement)) this.element.focus({ preventScroll: true });
      element.remove();
      this.#rows.delete(key);
    }
    largest.forEach((namespace, index) => {
      if (!this.#rows.has(namespace.key)) {
        if (this.#rows.size >= this.#limit) return;
        this.#rows.set(namespace.key, makeRow(namespace, this.#actions));
        this.#body.append(this.#rows.get(namespace.key).element);
      }
      const [{ element }, there] = [this.#rows.get(namespace.key), this.#body.children[index]];
      if (!held && element !== there) there.before(element);
    });
  }
}

function makeRow(first, { evict, highlight }) {
  let namespace = first; // a snapshot makes another for the same key
  const [blocks, onDisk] = [h("td", { class: "number" }), h("td", { class: "number cache-disk" })];
  const [colour, meter] = [swatch(first), h("div", { class: "cache-meter" })];
  const label = `Evict ${namespaceText(first)}`;
  const button = h(
    "button",
    { class: "button quiet danger", "aria-label": label, onclick: () => evict(namespace) },
    "Evict",
  );
  const point = () => highlight(first.key);
  const element = h(
    "tr",
    { onpointerenter: point, onfocusin: point },
    h("td", null, h("div", { class: "cache-owner" }, colour, name("tenant", first.tenant, BRIEF))),
    h("td", null, name("salt", first.salt, BRIEF)),
    blocks,
    onDisk,
    h("td", { class: "cache-share" }, meter),
    h("td", { class: "cache-action" }, button),
  );

  function update(latest, total) {
    namespace = latest;
    blocks.textContent = count(latest.size);
    onDisk.textContent = count(latest.levels[1].size);
    colour.style.background = meter.style.color = `var(--cache-${latest.colour})`;
    meter.style.setProperty("--share", latest.size / total);
  }

  return { element, update };
}
