// One chart's card: its plot, and a legend that reads out the latest values or those pointed at.

import { announce, h, svg, takeKey } from "../shell/dom.js";
import { Plot } from "./plot.js";
import { clock, written } from "./units.js";

export class Chart {
  #figure;
  #pointAt;
  #values;
  #note = h("span", { class: "muted small number" });
  #shapes = svg("g");
  #cursor = svg("g", { class: "live-cursor" });
  #frame;
  #plot = null;
  #pointed = null;

  /** `pointAt` is told the point under the pointer or the keys, or null, for all charts to show. */
  constructor(figure, pointAt) {
    this.#figure = figure;
    this.#pointAt = pointAt;
    this.#values = figure.series.map(() => h("b", { class: "number" }));
    const follow = (event) => this.#follow(event);
    this.#frame = h(
      "div",
      {
        class: "live-plot",
        role: "img",
        tabindex: 0,
        "aria-description": "The arrow keys read out earlier values.",
        onpointerdown: follow,
        onpointermove: follow,
        onpointerleave: (event) => event.pointerType === "mouse" && pointAt(null),
        onblur: () => pointAt(null),
        onkeydown: (event) => this.#step(event),
      },
      svg("svg", { "aria-hidden": "true" }, this.#shapes, this.#cursor),
    );
    const legend = figure.series.map(({ label }, index) =>
      h("li", null, swatch(index), `${label} `, this.#values[index]),
    );
    this.element = h(
      "section",
      { class: "card live-chart", "aria-label": figure.title },
      h("header", null, h("h3", null, figure.title), this.#note),
      h("ul", { class: "live-legend" }, legend),
      this.#frame,
    );
  }

  draw(view) {
    this.#plot = new Plot(this.#figure, view, this.#frame.clientWidth, this.#frame.clientHeight);
    this.#shapes.replaceChildren(...this.#plot.shapes());
    // A screen reader would say each new label of the element that has the focus.
    if (document.activeElement !== this.#frame) this.#frame.ariaLabel = this.#summary(view);
  }

  readOut(pointed) {
    const { unit, series, note } = this.#figure;
    const point = pointed ?? this.#plot.view.points.at(-1);
    this.#pointed = pointed;
    this.#note.textContent = pointed ? moment(pointed) + (unit.bare ? ` · ${note}` : "") : note;
    series.forEach(
      ({ key }, index) => (this.#values[index].textContent = written(unit, point?.[key])),
    );
    this.#cursor.replaceChildren(...(pointed ? this.#plot.cursor(pointed) : []));
  }

  #summary({ points, from, to }) {
    const { title, note, unit, series } = this.#figure;
    const lines = series.map(({ key, label }) => {
      const values = points.map((point) => point[key] ?? null).filter((value) => value !== null);
      if (values.length === 0) return `${label}: no values.`;
      const [latest, highest] = [values.at(-1), Math.max(...values)].map(unit.format);
      return `${label}: latest ${latest}, highest ${highest}.`;
    });
    const restarts = points.reduce((sum, point) => sum + point.restarts, 0);
    const span = `the last ${Math.round((to - from) / 60_000)} min`;
    if (restarts) lines.push(`Engine restarts: ${restarts}.`);
    return `${title}, ${note}, ${span}. ${lines.join(" ")}`;
  }

  #follow(event) {
    const time = this.#plot.timeAt(event.clientX - this.#frame.getBoundingClientRect().left);
    const { points, from, to } = this.#plot.view;
    const away = (point) => Math.abs(point.time - time);
    const near = points.filter((point) => away(point) < (to - from) / 20);
    this.#pointAt(near.sort((a, b) => away(a) - away(b))[0] ?? null);
  }

  #step(event) {
    if (event.key === "Escape") return this.#pointAt(null);
    const { points } = this.#plot.view;
    const last = points.length - 1;
    const at = this.#pointed ? points.indexOf(this.#pointed) : last + 1;
    const moves = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      PageUp: at - 10,
      PageDown: at + 10,
      Home: 0,
      End: last,
    };
    const move = takeKey(event, moves);
    if (move === null || last < 0) return;
    const point = points[Math.max(0, Math.min(last, move))];
    this.#pointAt(point);
    const { unit, series } = this.#figure;
    const values = series.map(({ key, label }) => `${label} ${written(unit, point[key])}`);
    announce(`${moment(point)}: ${values.join(", ")}`);
  }
}

function moment({ time, state, restarts }) {
  const event = restarts > 0 ? "engine restarted" : state !== "healthy" && state;
  return event ? `${clock(time)}, ${event}` : clock(time);
}

function swatch(index) {
  const attributes = { class: `live-series-${index}`, viewBox: "0 0 18 4", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { class: "live-line", d: "M1 2H17" }));
}
