// Draws the axes, lines and marks of a chart as SVG, in pixels.

import { svg } from "../shell/dom.js";
import { ticks } from "./units.js";

const MARGIN = { left: 50, right: 8, top: 14, bottom: 22 };

export class Plot {
  /** `view` has the `points` that lie between the times `from` and `to`. */
  constructor(figure, view, width, height) {
    Object.assign(this, { figure, view });
    [this.left, this.right] = [MARGIN.left, width - MARGIN.right];
    [this.top, this.bottom] = [MARGIN.top, height - MARGIN.bottom];
    const values = figure.series.flatMap(({ key }) => view.points.map((point) => point[key] ?? 0));
    this.ticks = ticks(figure.unit, Math.max(0, ...values));
  }

  x(time) {
    const { from, to } = this.view;
    return +(this.left + ((time - from) / (to - from)) * (this.right - this.left)).toFixed(1);
  }

  y(value) {
    return +(this.bottom - (value / this.ticks.at(-1)) * (this.bottom - this.top)).toFixed(1);
  }

  timeAt(x) {
    const { from, to } = this.view;
    return from + ((x - this.left) / (this.right - this.left)) * (to - from);
  }

  shapes() {
    const lines = this.figure.series.map(({ key }, index) => this.#series(key, index));
    return [...this.#outages(), ...this.#axes(), ...lines.reverse(), ...this.#restarts()];
  }

  cursor(point) {
    const x = this.x(point.time);
    const dots = this.figure.series.flatMap(({ key }, index) =>
      has(point, key)
        ? svg("circle", { class: `live-series-${index}`, cx: x, cy: this.y(point[key]), r: 3.5 })
        : [],
    );
    return [svg("path", { d: `M${x} ${this.top}V${this.bottom}` }), ...dots.reverse()];
  }

  #axes() {
    const { from, to } = this.view;
    const values = this.ticks.flatMap((value) => [
      svg("path", { class: "live-rule", d: `M${this.left} ${this.y(value)}H${this.right}` }),
      label(this.left - 8, this.y(value) + 4, "end", this.figure.unit.tick(value)),
    ]);
    const spanS = Math.round((to - from) / 1000);
    const steps = spanS % 180 === 0 || spanS === 60 ? 3 : 5;
    const times = Array.from({ length: steps + 1 }, (_, index) => {
      const ageS = (index * spanS) / steps;
      const text = ageS === 0 ? "now" : spanS > 60 ? `−${ageS / 60} min` : `−${ageS} s`;
      return label(this.x(to - 1000 * ageS), this.bottom + 17, ageS ? "middle" : "end", text);
    });
    return [...values, ...times];
  }

  #series(key, index) {
    const place = (point) => `${this.x(point.time)} ${this.y(point[key])}`;
    const runs = runsOf(
      this.view.points,
      (point) => has(point, key),
      (point) => point.joined,
    );
    // A run of one point is a step of no length, which a round cap draws as a dot.
    const line = (run) => `M${run.map(place).join("L")}h0`;
    const area = (run) => `${line(run)}V${this.bottom}H${this.x(run[0].time)}Z`;
    return svg(
      "g",
      { class: `live-series-${index}` },
      index === 0 && svg("path", { class: "live-area", d: runs.map(area).join("") }),
      svg("path", { class: "live-line", d: runs.map(line).join("") }),
    );
  }

  #outages() {
    const runs = runsOf(
      this.view.points,
      (point) => point.state !== "healthy",
      () => true,
    );
    return runs.map((run) => {
      const x = Math.max(this.left, this.x(run[0].time - 500));
      const width = Math.min(this.right, this.x(run.at(-1).time + 500)) - x;
      return svg("rect", {
        class: "live-outage",
        x,
        y: this.top,
        width,
        height: this.bottom - this.top,
      });
    });
  }

  #restarts() {
    return this.view.points
      .filter((point) => point.restarts > 0)
      .map((point) => `M${this.x(point.time)} ${this.bottom}V${this.top}l-4 -7h8l-4 7`)
      .map((d) => svg("path", { class: "live-restart", d }));
  }
}

function has(point, key) {
  return point[key] !== null && point[key] !== undefined;
}

function label(x, y, anchor, text) {
  return svg("text", { x, y, "text-anchor": anchor }, text);
}

/** The stretches of neighbouring points that `belong`. One that does not `go on` starts another. */
function runsOf(points, belongs, goesOn) {
  const runs = [];
  points.forEach((point, index) => {
    if (!belongs(point)) return;
    if (index > 0 && belongs(points[index - 1]) && goesOn(point)) runs.at(-1).push(point);
    else runs.push([point]);
  });
  return runs;
}
