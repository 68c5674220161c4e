// The Live tab: the server's state, its headline numbers, and charts of the last minutes.

import { h, setText } from "../shell/dom.js";
import { literal } from "../shell/literal.js";
import { Chart } from "./chart.js";
import { Engines } from "./engines.js";
import { figuresFor } from "./figures.js";
import { KEEP_MS } from "./history.js";
import { Sampler } from "./sampler.js";
import { written } from "./units.js";

const SPANS_MS = [60_000, 5 * 60_000, KEEP_MS];
const TONES = {
  healthy: "good",
  asleep: "muted",
  loading: "warning",
  restarting: "warning",
  stopping: "warning",
};

export function mount(root, shell) {
  return new Live(root, shell);
}

class Live {
  #shell;
  #sampler;
  #engines;
  #state = h("h2", { class: "live-state", role: "status" }, "Connecting");
  #message = h("p");
  #spans = SPANS_MS.map((span) =>
    h(
      "button",
      { class: "button quiet", onclick: () => this.#setSpan(span) },
      `${span / 60_000} min`,
    ),
  );
  #scope = h("p", { class: "notice small", hidden: true });
  #tiles = h("dl", { class: "live-tiles" });
  #grid = h("div", { class: "live-charts" });
  #restartMark = h("li", { class: "restart" }, "Engine restart");
  #figures = null;
  #charts = [];
  #viewer = null; // what the figures were chosen for
  #span = 0;
  #pointed = null;
  #shown = false;

  constructor(root, shell) {
    this.#shell = shell;
    this.#sampler = new Sampler(shell.api, () => this.#draw());
    this.#engines = shell.server.router ? new Engines(shell) : null;
    const spans = h(
      "div",
      { class: "live-spans", role: "group", "aria-label": "Time shown" },
      this.#spans,
    );
    const marks = h(
      "ul",
      { class: "live-marks muted small" },
      this.#restartMark,
      h("li", { class: "outage" }, "Not serving"),
    );
    const top = h("header", { class: "headline" }, this.#state, this.#message, spans);
    root.append(
      h(
        "div",
        { class: "live" },
        top,
        this.#scope,
        this.#tiles,
        this.#engines?.element,
        this.#grid,
        marks,
      ),
    );
    this.#setSpan(SPANS_MS[0]);
    let width = 0;
    new ResizeObserver(() => {
      if (width !== (width = root.offsetWidth)) this.#draw();
    }).observe(root);
  }

  show() {
    this.#shown = true;
    this.#sampler.wantsEngines = this.#engines !== null;
    this.#draw();
  }

  hide() {
    this.#shown = this.#sampler.wantsEngines = false;
  }

  #setSpan(span) {
    this.#span = span;
    this.#spans.forEach((button, index) => (button.ariaPressed = String(SPANS_MS[index] === span)));
    this.#draw();
  }

  #draw() {
    const { health, history, engines } = this.#sampler;
    if (!this.#shown || health === null) return;
    const { reading } = history;
    const latest = history.points.at(-1);
    this.#drawState(health, latest);
    this.#chooseFigures(reading?.whole ?? true, reading?.tenant ?? null);
    this.#tiles.replaceChildren(...this.#figures.tiles.map((each) => tile(each, latest, reading)));
    this.#engines?.draw(engines);

    const [from, to] = [latest.time - this.#span, latest.time];
    const points = history.points.filter((point) => point.time >= from);
    for (const chart of this.#charts) chart.draw({ points, from, to });
    this.#pointAt(points.includes(this.#pointed) ? this.#pointed : null);
  }

  #drawState({ state, message }, { running, waiting, generated, prompt }) {
    setText(this.#state, state[0].toUpperCase() + state.slice(1));
    this.#state.dataset.tone = TONES[state] ?? "danger";
    const doing = running || waiting || generated || prompt ? "Serving requests" : "Idle";
    this.#message.textContent = message || (state === "asleep" ? "POST /wakeup wakes it." : doing);
  }

  #chooseFigures(whole, tenant) {
    const viewer = JSON.stringify([whole, tenant]);
    if (viewer === this.#viewer) return;
    this.#viewer = viewer;
    this.#figures = figuresFor(this.#shell.server, whole);
    this.#charts = this.#figures.charts.map(
      (figure) => new Chart(figure, (point) => this.#pointAt(point)),
    );
    this.#grid.replaceChildren(...this.#charts.map((chart) => chart.element));
    const { server, askAdminKey } = this.#shell;
    const whose = tenant === null ? "your tenant" : ["tenant ", literal(tenant, 48)];
    const unlock = h("button", { class: "button", onclick: askAdminKey }, "See the whole server");
    const text = h("span", null, "Your key shows only the requests of ", whose, ".");
    this.#restartMark.hidden = !whole || server.router;
    this.#scope.hidden = whole;
    this.#scope.replaceChildren(text, server.has_admin_key ? unlock : "");
  }

  #pointAt(point) {
    this.#pointed = point;
    for (const chart of this.#charts) chart.readOut(point);
  }
}

function tile({ label, unit, value, note }, point, reading) {
  return h(
    "div",
    { class: "card" },
    h("dt", { class: "muted small" }, label),
    h("dd", { class: "live-value number" }, written(unit, reading && value(point, reading))),
    h("dd", { class: "muted small" }, reading ? note(point, reading) : ""),
  );
}
