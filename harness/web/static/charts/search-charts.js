// A search's samples as parallel coordinates and as scatter plots, coloured by rank, and shares as bars.

import { h } from "../core/dom.js";
import { figure } from "../core/format.js";
import { href } from "../core/route.js";
import { CanvasChart, dot, fitted, setFont } from "./canvas-chart.js";
import { rankColours, themeColour } from "./colours.js";
import { extentOf, padded, Scale } from "./scales.js";

/** @typedef {{axis: number, low: number, high: number}} Interval */
/** @typedef {{space: Schemas["SearchSpace"], within: Interval[]}} SpaceSpec */
/** @typedef {Schemas["SamplePoint"]} SamplePoint */

/** @param {Schemas["SearchSpace"]} space @param {number} index @returns {import("./canvas-chart.js").AxisSpec} */
function axisSpec({ axes, points }, index) {
  const { name, scale, labels } = axes[index];
  const values = points.map(({ coordinates }) => coordinates[index] ?? Number.NaN);
  return {
    domain: extentOf(values, scale === "log"),
    kind: scale,
    labels,
    title: name,
    isWhole: values.every(Number.isInteger),
  };
}

/** @param {SamplePoint} point @param {Interval[]} within */
function isWithin({ coordinates }, within) {
  /** @param {Interval} interval */
  const holds = ({ axis, low, high }) => (coordinates[axis] ?? Number.NaN) >= low && (coordinates[axis] ?? 0) <= high;
  return within.every(({ axis }) => within.some((each) => each.axis === axis && holds(each)));
}

/** Call `draw` for each sample with the pen set, so that the best of those in the filter lie on top.
 * @param {CanvasRenderingContext2D} pen @param {SpaceSpec} spec @param {(point: SamplePoint) => void} draw */
function eachSample(pen, { space, within }, draw) {
  const [colourOf, faint] = [rankColours(), themeColour("border-strong")];
  const { inside = [], outside = [] } = Object.groupBy(space.points, (point) =>
    isWithin(point, within) ? "inside" : "outside",
  );
  pen.save();
  pen.strokeStyle = pen.fillStyle = faint;
  pen.globalAlpha = 0.5;
  outside.forEach(draw);
  pen.globalAlpha = inside.length > 200 ? 0.45 : 0.85;
  for (const point of inside.toReversed()) {
    pen.strokeStyle = pen.fillStyle = colourOf((point.rank - 1) / Math.max(space.total - 1, 1));
    draw(point);
  }
  pen.restore();
}

/** @param {Schemas["SearchSpace"]} space @param {SamplePoint} point */
function sampleTooltip({ axes }, { rank, trial_id: trial, coordinates }) {
  const rows = axes.map(({ name, labels }, index) => {
    const value = coordinates[index];
    return h(
      "tr",
      {},
      h("td.muted", {}, name),
      h("td.number", {}, value === null ? "none" : (labels[value] ?? figure(value))),
    );
  });
  return [h("p", {}, h("b", {}, `Trial ${trial}`), ` · rank ${rank}`), h("table", {}, rows)];
}

/** @extends {CanvasChart<SpaceSpec & {onfilter: (axis: number, range: [number, number] | null) => void}>} */
class ParallelChart extends CanvasChart {
  /** @type {{x: number, scale: Scale}[]} */
  #axes = [];
  #brush = Object.assign(document.createElement("div"), { className: "cursor", hidden: true });
  /** @type {{axis: number, from: number} | null} */
  #drag = null;

  connectedCallback() {
    super.connectedCallback();
    this.append(this.#brush);
    this.onpointerdown = (event) => {
      const { x, y } = this.pointOf(event);
      const axis = this.#axes.findIndex((each) => Math.abs(each.x - x) < 30);
      if (event.button !== 0 || axis < 0) return;
      this.#drag = { axis, from: y };
      this.setPointerCapture(event.pointerId);
    };
    this.onpointermove = (event) => this.#move(this.pointOf(event));
    this.onpointerup = (event) => this.#endDrag(this.pointOf(event).y);
    this.onpointerleave = this.onpointercancel = () => {
      this.#drag = null;
      this.#brush.hidden = this.tooltip.hidden = true;
    };
  }

  /** A sample that has no value lies below the axis. @param {SamplePoint} point @param {number} axis */
  #heightOf({ coordinates }, axis) {
    const value = coordinates[axis];
    return value === null ? this.clientHeight - 10 : this.#axes[axis].scale.at(value);
  }

  /** @param {CanvasRenderingContext2D} pen @param {SpaceSpec} spec @param {number} width @param {number} height */
  draw(pen, spec, width, height) {
    const { axes, points } = spec.space;
    const gap = (width - 130) / Math.max(axes.length - 1, 1);
    const [top, bottom] = [36, height - 32];
    this.#axes = axes.map((_, index) => {
      const axis = axisSpec(spec.space, index);
      return {
        x: Math.round(72 + index * gap) + 0.5,
        scale: new Scale(padded(axis.domain, axis.kind === "log"), [bottom, top], axis),
      };
    });
    pen.lineWidth = points.length > 200 ? 1 : 1.5;
    eachSample(pen, spec, (point) => {
      pen.beginPath();
      for (const [index, { x }] of this.#axes.entries()) pen.lineTo(x, this.#heightOf(point, index));
      pen.stroke();
    });
    this.#axes.forEach(({ x, scale }, index) => {
      Object.assign(pen, {
        strokeStyle: themeColour("muted"),
        lineWidth: 1,
        textBaseline: "middle",
        textAlign: "center",
      });
      pen.stroke(new Path2D(`M${x} ${top - 4}V${bottom + 4}`));
      setFont(pen, 12, 600);
      pen.fillStyle = themeColour("text");
      pen.fillText(fitted(pen, axes[index].name, Math.min(gap - 8, 2 * x, 2 * (width - x))), x, 14);
      setFont(pen, 11);
      const labels = scale.ticks(44).map(({ value, label }) => ({ y: scale.at(value), label }));
      if (points.some(({ coordinates }) => coordinates[index] === null)) labels.push({ y: height - 10, label: "none" });
      Object.assign(pen, { strokeStyle: themeColour("surface"), lineWidth: 4, lineJoin: "round", textAlign: "right" });
      for (const { y, label } of labels) {
        pen.strokeText(fitted(pen, label, 62), x - 9, y);
        pen.fillText(fitted(pen, label, 62), x - 9, y);
        pen.fillRect(x - 4, Math.round(y), 4, 1);
      }
    });
    Object.assign(pen, { fillStyle: themeColour("accent"), globalAlpha: 0.3 });
    for (const { axis, low, high } of spec.within) {
      const { x, scale } = this.#axes[axis];
      const [from, to] = [high, low].map((value) =>
        Math.min(Math.max(scale.at(value) || Infinity, top - 6), bottom + 6),
      );
      pen.fillRect(x - 7, from - 2, 14, to - from + 4);
    }
    pen.globalAlpha = 1;
  }

  /** @param {{x: number, y: number}} point */
  #move({ x, y }) {
    this.tooltip.hidden = true;
    if (this.#drag) {
      const [top, height] = [Math.min(y, this.#drag.from), Math.abs(y - this.#drag.from)];
      const left = this.#axes[this.#drag.axis].x - 8;
      Object.assign(this.#brush.style, { left: `${left}px`, width: "16px", top: `${top}px`, height: `${height}px` });
      this.#brush.hidden = false;
      return;
    }
    const next = this.#axes.findIndex((axis) => axis.x > x);
    if (next < 1 || !this.current) return;
    const { space, within } = this.current;
    const share = (x - this.#axes[next - 1].x) / (this.#axes[next].x - this.#axes[next - 1].x);
    const heightOf = (/** @type {SamplePoint} */ point) =>
      this.#heightOf(point, next - 1) * (1 - share) + this.#heightOf(point, next) * share;
    const found = space.points.find((point) => isWithin(point, within) && Math.abs(heightOf(point) - y) < 3);
    if (found) this.showTooltip(sampleTooltip(space, found), x, y);
  }

  /** A click without a drag takes the axis's filter off. @param {number} y */
  #endDrag(y) {
    if (!this.#drag) return;
    const { axis, from } = this.#drag;
    const ends = [Math.max(from, y), Math.min(from, y)].map((pixel) =>
      Number(this.#axes[axis].scale.valueAt(pixel).toPrecision(6)),
    );
    this.#drag = null;
    this.#brush.hidden = true;
    this.current?.onfilter(axis, Math.abs(y - from) > 4 ? [ends[0], ends[1]] : null);
  }
}

/** @extends {CanvasChart<SpaceSpec & {axis: number}>} */
class ScatterChart extends CanvasChart {
  /** @type {{x: number, y: number, point: SamplePoint}[]} */
  #dots = [];

  connectedCallback() {
    super.connectedCallback();
    this.onpointermove = (event) => {
      const found = this.#dotAt(event);
      this.style.cursor = found ? "pointer" : "";
      this.tooltip.hidden = true;
      if (found && this.current) this.showTooltip(sampleTooltip(this.current.space, found.point), found.x, found.y);
    };
    this.onpointerleave = () => {
      this.tooltip.hidden = true;
    };
    this.onclick = (event) => {
      const found = this.#dotAt(event);
      if (found) location.hash = href(`/trials/${found.point.trial_id}`);
    };
  }

  /** @param {MouseEvent} event */
  #dotAt(event) {
    const { x, y } = this.pointOf(event);
    return this.#dots.findLast((each) => Math.hypot(each.x - x, each.y - y) < 6);
  }

  /** @param {CanvasRenderingContext2D} pen @param {SpaceSpec & {axis: number}} spec */
  draw(pen, spec) {
    const metric = spec.space.axes.length - 1;
    const plot = this.drawAxes(pen, axisSpec(spec.space, spec.axis), axisSpec(spec.space, metric), 6, 10);
    const isCategorical = spec.space.axes[spec.axis].scale === "categorical";
    this.#dots = [];
    eachSample(pen, spec, (point) => {
      const [value, result] = [point.coordinates[spec.axis], point.coordinates[metric]];
      if (value === null || result === null) return;
      const jitter = isCategorical ? (((point.trial_id * 0.618) % 1) - 0.5) * 0.3 : 0; // Equal values would hide each other.
      const [x, y] = [plot.x.at(value + jitter), plot.y.at(result)];
      this.#dots.push({ x, y, point });
      dot(pen, x, y, spec.space.points.length > 200 ? 2 : 3.5);
    });
  }
}

/** @extends {CanvasChart<{shares: [name: string, share: number][]}>} */
class ShareChart extends CanvasChart {
  /** @param {CanvasRenderingContext2D} pen @param {{shares: [string, number][]}} spec @param {number} width @param {number} height */
  draw(pen, { shares }, width, height) {
    const row = Math.min(height / shares.length, 44);
    setFont(pen, 12);
    pen.textBaseline = "middle";
    const left = Math.min(Math.max(...shares.map(([name]) => pen.measureText(name).width)) + 16, width / 2);
    shares.forEach(([name, share], index) => {
      const [y, length] = [(index + 0.5) * row, Math.max((share / shares[0][1]) * (width - left - 48), 2)];
      pen.fillStyle = themeColour("text");
      pen.fillText(fitted(pen, name, left - 12), 4, y);
      pen.fillText(`${Math.round(share * 100)}%`, left + length + 8, y);
      pen.fillStyle = themeColour("accent");
      pen.beginPath();
      pen.roundRect(left, y - 8, length, 16, 3);
      pen.fill();
    });
  }
}

customElements.define("parallel-chart", ParallelChart);
customElements.define("scatter-chart", ScatterChart);
customElements.define("share-chart", ShareChart);
