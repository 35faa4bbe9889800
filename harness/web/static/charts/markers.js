// How a trial's events look above its curves. Each kind has a shape of its own, so none depends on colour alone.

import { h } from "../core/dom.js";
import { themeColour } from "./colours.js";

/** @typedef {Schemas["Marker"]["kind"]} MarkerKind */

/** @type {Record<MarkerKind, {label: string, shape: string, colour: string}>} */
export const MARKERS = {
  checkpoint: { label: "Checkpoint", shape: "M0-3.5L3.5 0L0 3.5L-3.5 0z", colour: "muted" },
  fork: { label: "Fork", shape: "M0 4V0L-3.5-4M0 0L3.5-4", colour: "active" },
  pause: { label: "Pause", shape: "M-2-3.5v7M2-3.5v7", colour: "waiting" },
  stop: { label: "Stop", shape: "M-3-3h6v6h-6z", colour: "muted" },
  crash: { label: "Crash", shape: "M-3.5-3.5l7 7M3.5-3.5l-7 7", colour: "bad" },
  resume: { label: "Exact resume", shape: "M-4 0l3 3l5-6.5", colour: "good" },
  inexact_resume: { label: "Inexact resume", shape: "M0-4L4 3.5H-4z", colour: "bad" },
};

/** @param {MarkerKind} kind */
export function markerLabel(kind) {
  const { label, shape, colour } = MARKERS[kind];
  const props = { viewBox: "-7 -7 14 14", "aria-hidden": true, style: { color: `var(--${colour})` } };
  return h("span.keyed", {}, h("svg.icon", props, h("path", { d: shape })), label);
}

/**
 * Draw the markers in a row above the plot. Those at one place stand side by side, in the order in which they came.
 * @param {CanvasRenderingContext2D} pen @param {{pixel: number, kind: MarkerKind}[]} markers
 * @param {{top: number, bottom: number, right: number}} plot
 */
export function drawMarkers(pen, markers, { top, bottom, right }) {
  pen.save();
  for (const cluster of Map.groupBy(markers, ({ pixel }) => Math.round(pixel / 8)).values()) {
    const kinds = [...new Set(cluster.map(({ kind }) => kind))];
    const first = Math.min(cluster[0].pixel - (kinds.length - 1) * 5.5, right + 8 - (kinds.length - 1) * 11);
    kinds.forEach((kind, index) => {
      Object.assign(pen, { strokeStyle: themeColour(MARKERS[kind].colour), lineWidth: 1.6, lineJoin: "round" });
      pen.translate(first + index * 11, top - 9);
      pen.stroke(new Path2D(MARKERS[kind].shape));
      pen.translate(-first - index * 11, 9 - top);
    });
  }
  Object.assign(pen, { lineWidth: 1, globalAlpha: 0.6 });
  pen.setLineDash([3, 3]);
  for (const { pixel, kind } of markers.filter((marker) => marker.kind !== "checkpoint")) {
    pen.strokeStyle = themeColour(MARKERS[kind].colour);
    pen.stroke(new Path2D(`M${Math.round(pixel) + 0.5} ${top}V${bottom}`));
  }
  pen.restore();
}
