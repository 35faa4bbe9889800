// Curves with a readout under the pointer. Dragging zooms, and the arrows, + and - do the same from the keyboard.

import { h } from "../core/dom.js";
import { figure, plural } from "../core/format.js";
import { CanvasChart, dot, setFont } from "./canvas-chart.js";
import { dashesOf, seriesName, themeColour } from "./colours.js";
import { drawMarkers, markerLabel } from "./markers.js";
import { extentOf, inUnit } from "./scales.js";
import { indexFrom, withoutOutliers } from "./statistics.js";

/** @typedef {import("./statistics.js").Line} Line */
/**
 * @typedef {object} Series
 * @property {string} label
 * @property {number} slot Of its colour.
 * @property {number[]} x
 * @property {number[]} y
 * @property {Line[]} [behind] The raw lines behind a smoothed one, or behind a mean.
 * @property {number[]} [spread]
 * @property {number[]} [seeds] How many seeds each point of a mean has.
 * @property {number[]} [notFinite]
 */
/**
 * @typedef {object} LineSpec
 * @property {Series[]} series
 * @property {Omit<import("./canvas-chart.js").AxisSpec, "domain">} across
 * @property {import("./scales.js").Unit} [unit]
 * @property {boolean} [isLog]
 * @property {boolean} [ignoresOutliers]
 * @property {string} [highlighted] The label of the one series that is not faded.
 * @property {boolean} [startsAtZero]
 * @property {number[]} [reach] What the horizontal axis covers in any case, so that charts side by side share it.
 * @property {[number, number] | null} [zoom]
 * @property {{x: number, kind: import("./markers.js").MarkerKind, text: string}[]} [markers]
 * @property {(zoom: [number, number] | null) => void} [onzoom]
 */

const MOST_IN_A_TOOLTIP = 12;
const MOST_POINTS_WITH_DOTS = 40;

/** @param {number} slot */
export function swatch(slot) {
  const style = {
    borderColor: `var(--${seriesName(slot)})`,
    borderTopStyle: dashesOf(slot).length ? "dotted" : "solid",
  };
  return h("i.swatch", { style });
}

/** Yield the heights that are in view, and those just outside it. @param {LineSpec} spec */
function* heightsOf({ series, zoom, startsAtZero }) {
  if (startsAtZero) yield 0;
  for (const each of series) {
    for (const { x, y } of [each, ...(each.behind ?? [])]) {
      const [first, last] = zoom ? zoom.map((end) => indexFrom(x, end)) : [0, x.length];
      const isBetweenTwo = first === last && first > 0 && last < x.length;
      yield* isBetweenTwo ? y.slice(first - 1, last + 1) : y.slice(first, x[last] === zoom?.[1] ? last + 1 : last);
    }
    for (const [index, spread] of (each.spread ?? []).entries()) {
      if (!zoom || (each.x[index] >= zoom[0] && each.x[index] <= zoom[1]))
        yield* [each.y[index] - spread, each.y[index] + spread];
    }
  }
}

/** Return the series' point that is nearest to that x. One that is not finite has no y. @param {Series} series @param {number} wanted */
function nearestOf(series, wanted) {
  const next = indexFrom(series.x, wanted);
  /** @type {{index: number, x: number, y: number | null}[]} */
  const points = [
    ...[next - 1, next]
      .filter((index) => index in series.x)
      .map((index) => ({ index, x: series.x[index], y: series.y[index] })),
    ...(series.notFinite ?? []).map((x) => ({ index: -1, x, y: null })),
  ];
  if (!points.length) return null;
  const isPastItsEnds = points.every(({ x }) => x < wanted) || points.every(({ x }) => x > wanted);
  return {
    ...points.reduce((a, b) => (Math.abs(b.x - wanted) < Math.abs(a.x - wanted) ? b : a)),
    series,
    isPastItsEnds,
  };
}

/** @extends {CanvasChart<LineSpec>} */
class LineChart extends CanvasChart {
  /** @type {ReturnType<CanvasChart<LineSpec>["drawAxes"]> | undefined} */
  #plot;
  #cursor = Object.assign(document.createElement("div"), { className: "cursor", hidden: true });
  #at = Number.NaN;
  /** @type {number | null} */
  #dragFrom = null;

  connectedCallback() {
    super.connectedCallback();
    this.append(this.#cursor);
    this.onpointerdown = (event) => {
      if (event.button !== 0 || !this.current?.onzoom) return;
      this.#dragFrom = this.#clamped(this.pointOf(event).x);
      this.setPointerCapture(event.pointerId);
    };
    this.onpointermove = (event) => this.#pointAt(this.pointOf(event).x);
    this.onpointerup = (event) => this.#endDrag(this.#clamped(this.pointOf(event).x));
    this.onpointerleave = this.onpointercancel = this.onblur = () => this.#hideReadout();
    this.ondblclick = () => this.current?.onzoom?.(null);
    this.onkeydown = (event) => this.#press(event);
  }

  legend() {
    return [...new Map(this.current?.series.map((series) => [series.label, series])).values()];
  }

  /** @param {CanvasRenderingContext2D} pen @param {LineSpec} spec */
  draw(pen, spec) {
    const markers = spec.markers ?? [];
    const places = spec.series.flatMap(({ x, notFinite = [] }) => [x[0], x[x.length - 1], ...notFinite]);
    const across = {
      ...spec.across,
      domain: spec.zoom ?? extentOf([...places, ...(spec.reach ?? []), ...markers.map(({ x }) => x)]),
    };
    const kind = /** @type {"log" | "linear"} */ (spec.isLog ? "log" : "linear");
    const heights = [...heightsOf(spec)];
    const shown = spec.ignoresOutliers ? withoutOutliers(heights) : heights;
    const up = { domain: extentOf(shown, spec.isLog), kind, unit: spec.unit };
    const plot = this.drawAxes(pen, across, up, markers.length ? 20 : 6);
    this.#plot = plot;
    const placed = markers.map(({ x, kind }) => ({ pixel: plot.x.at(x), kind }));
    drawMarkers(
      pen,
      placed.filter(({ pixel }) => pixel >= plot.left - 1 && pixel <= plot.right + 1),
      plot,
    );
    pen.save();
    pen.clip(new Path2D(`M${plot.left - 3} ${plot.top}H${plot.right + 3}V${plot.bottom}H${plot.left - 3}z`));
    const chosen = spec.series.filter(({ label }) => label === spec.highlighted);
    for (const series of (chosen.length ? chosen : spec.series).toReversed()) this.#drawBackground(pen, series);
    for (const series of spec.series.toReversed()) this.#drawSeries(pen, series, chosen.length ? 0.15 : 1);
    for (const series of chosen) this.#drawSeries(pen, series, 1);
    pen.restore();
    this.#drawRemarks(pen, spec, heights.length - shown.length);
    if (!this.#cursor.hidden) this.#pointAt(this.#at);
  }

  /** @param {Line} line */
  #pathOf({ x, y }) {
    const path = new Path2D();
    let isJoined = false;
    x.forEach((at, index) => {
      const height = this.#plot?.y.at(y[index]) ?? Number.NaN;
      if (Number.isFinite(height)) path[isJoined ? "lineTo" : "moveTo"](this.#plot?.x.at(at) ?? 0, height);
      isJoined = Number.isFinite(height);
    });
    return path;
  }

  /** @param {CanvasRenderingContext2D} pen @param {Series} series */
  #drawBackground(pen, { slot, x, y, spread, behind = [] }) {
    const colour = themeColour(seriesName(slot));
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: 1, lineJoin: "bevel", globalAlpha: 0.28 });
    for (const line of behind) pen.stroke(this.#pathOf(line));
    if (!spread) return;
    const floor = this.current?.isLog ? (this.#plot?.y.domain[0] ?? 1) / 10 : -Infinity;
    const edge = (/** @type {number} */ sign) => y.map((mean, index) => Math.max(mean + sign * spread[index], floor));
    pen.globalAlpha = 0.15;
    pen.fill(this.#pathOf({ x: [...x, ...x.toReversed()], y: [...edge(1), ...edge(-1).reverse()] }));
  }

  /** @param {CanvasRenderingContext2D} pen @param {Series} series @param {number} opacity */
  #drawSeries(pen, series, opacity) {
    if (!this.#plot) return;
    const { x, y, top, bottom } = this.#plot;
    const colour = themeColour(seriesName(series.slot));
    // Many points read better as a hairline, which is also many times quicker to draw.
    const isDense = !series.behind && series.x.length * (this.current?.series.length ?? 1) > 900;
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: isDense ? 1 : 1.75, globalAlpha: opacity });
    pen.setLineDash(dashesOf(series.slot));
    pen.stroke(this.#pathOf(series));
    pen.setLineDash([]);
    const dotted = series.x.length <= MOST_POINTS_WITH_DOTS ? series.x.keys() : [];
    for (const index of dotted) dot(pen, x.at(series.x[index]), y.at(series.y[index]), series.x.length > 1 ? 2 : 3);
    for (const at of series.notFinite ?? []) {
      pen.fill(new Path2D(`M${x.at(at)} ${top}l4 7h-8z`));
      pen.globalAlpha = opacity * 0.15;
      pen.fillRect(x.at(at) - 1, top, 2, bottom - top);
      pen.globalAlpha = opacity;
    }
  }

  /** Say what the lines cannot show. @param {CanvasRenderingContext2D} pen @param {LineSpec} spec @param {number} outliers */
  #drawRemarks(pen, { series, isLog }, outliers) {
    const lines = series.flatMap((each) => [each, ...(each.behind ?? [])]);
    const remarks = [
      series.some(({ notFinite }) => notFinite?.length) && "▲ NaN or infinite",
      isLog && lines.some(({ y }) => y.some((value) => value <= 0)) && "≤ 0 not shown",
      outliers > 0 && "outliers cut off",
    ];
    setFont(pen, 11);
    const [first, ...rest] = remarks.filter(Boolean);
    Object.assign(pen, { fillStyle: themeColour("muted"), textAlign: "right" });
    pen.fillText(first || "", this.#plot?.right ?? 0, (this.#plot?.bottom ?? 0) + 30);
    pen.textAlign = "left";
    pen.fillText(rest.join(", "), 4, (this.#plot?.bottom ?? 0) + 30);
  }

  /** @param {number} pixel */
  #clamped(pixel) {
    return Math.min(Math.max(pixel, this.#plot?.left ?? 0), this.#plot?.right ?? 0);
  }

  /** @param {number} pixel */
  #pointAt(pixel) {
    if (!this.#plot || !this.current) return;
    this.#at = this.#clamped(pixel);
    const from = this.#dragFrom ?? this.#at;
    const [left, width] = [Math.min(from, this.#at), Math.abs(from - this.#at)];
    const { top, bottom } = this.#plot;
    Object.assign(this.#cursor.style, {
      left: `${left}px`,
      width: `${width}px`,
      top: `${top}px`,
      height: `${bottom - top}px`,
    });
    this.#cursor.hidden = false;
    const readout = this.#dragFrom === null ? this.#readout(this.current, this.#plot.x) : null;
    if (readout) this.showTooltip(readout, this.#at, top);
    else this.tooltip.hidden = true;
  }

  /** Give each series' nearest point, and the markers nearby. @param {LineSpec} spec @param {import("./scales.js").Scale} scale */
  #readout({ series, markers = [], across, unit }, scale) {
    const wanted = scale.valueAt(this.#at);
    const nearest = series.flatMap((each) => nearestOf(each, wanted) ?? []);
    const distanceOf = (/** @type {{x: number}} */ { x }) => Math.abs(scale.at(x) - this.#at);
    const closest = Math.min(...nearest.map(distanceOf));
    const shown = nearest.filter((point) => !point.isPastItsEnds || distanceOf(point) <= closest + 4);
    shown.sort((a, b) => (b.y ?? Infinity) - (a.y ?? Infinity) || 0);
    const rows = shown.slice(0, MOST_IN_A_TOOLTIP).map(({ series: { slot, label, spread, seeds }, index, x, y }) => {
      const band = y !== null && spread && ` ± ${figure(spread[index], 2)} (${plural(seeds?.[index] ?? 0, "seed")})`;
      const value = h("td", {}, h("b", {}, y === null ? "NaN or infinite" : inUnit(y, unit, 6)), band);
      return h("tr", {}, h("td", {}, swatch(slot), label), value, h("td.muted", {}, `at ${inUnit(x, across.unit)}`));
    });
    const events = markers.filter(({ x }) => Math.abs(scale.at(x) - this.#at) < 10).slice(0, 6);
    if (!rows.length && !events.length) return null;
    return [
      h("table", {}, rows),
      shown.length > rows.length && h("p.muted", {}, `and ${shown.length - rows.length} more`),
      events.map(({ kind, text }) => h("p", {}, markerLabel(kind), h("span.muted", {}, ` ${text}`))),
    ];
  }

  #hideReadout() {
    this.#dragFrom = null;
    this.#cursor.hidden = this.tooltip.hidden = true;
  }

  /** @param {number} pixel */
  #endDrag(pixel) {
    const from = this.#dragFrom;
    if (from !== null && Math.abs(pixel - from) > 5) this.#zoomTo(Math.min(from, pixel), Math.max(from, pixel));
    this.#dragFrom = null;
  }

  /** @param {number} left @param {number} right */
  #zoomTo(left, right) {
    const [low, high] = [left, right].map((pixel) => Number(this.#plot?.x.valueAt(pixel).toPrecision(9)));
    const [start, end] = this.current?.reach ?? [low, high];
    // The curves reach just past the zoom, so where they end within it, there is no more to see.
    const showsAll = start > low && end < high;
    if (high > low) this.current?.onzoom?.(showsAll ? null : [low, high]);
    this.#hideReadout();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (!this.#plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const { left, right } = this.#plot;
    const at = Number.isNaN(this.#at) ? (left + right) / 2 : this.#at;
    const zoomBy = (/** @type {number} */ factor) =>
      this.#zoomTo(at - (at - left) * factor, at + (right - at) * factor);
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowLeft: () => this.#pointAt(at - (right - left) / 40),
      ArrowRight: () => this.#pointAt(at + (right - left) / 40),
      "+": () => zoomBy(0.5),
      "-": () => this.current?.zoom && zoomBy(2),
      0: () => this.current?.onzoom?.(null),
      Escape: () => this.#hideReadout(),
    };
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }
}

customElements.define("line-chart", LineChart);
