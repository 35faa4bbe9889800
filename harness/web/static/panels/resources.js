// A trial's speed, and what it uses.

import { chartCard } from "../charts/chart-card.js";
import { swatch } from "../charts/line-chart.js";
import { h } from "../core/dom.js";
import { saveCsv } from "../core/files.js";
import { bytes, duration, figure, percent } from "../core/format.js";
import { load } from "../core/loading.js";
import { empty, facts, loaded } from "../widgets/display.js";
import { markersOf } from "./curves.js";

/** @type {Record<string, [title: string, unit: import("../charts/scales.js").Unit]>} */
const MEASURES = {
  batches_per_second: ["Batches per second", "number"],
  data_wait: ["Time waiting for data", "share"],
  cpu_cores: ["CPU cores in use", "number"],
  memory: ["Memory", "bytes"],
  gpu_percent: ["GPU busy, in percent", "number"],
  gpu_memory: ["GPU memory", "bytes"],
};

/** @param {Schemas["UsageView"]} usage */
function totals(usage) {
  /** @param {string} label @param {number | null} value @param {(value: number) => string} text @returns {[string, View] | false} */
  const ifKnown = (label, value, text) => value !== null && [label, text(value)];
  return facts(
    [
      ifKnown("Time trained", usage.seconds, duration),
      ifKnown("Batches per second", usage.batches_per_second, (rate) => figure(rate, 3)),
      ifKnown("Records per second", usage.records_per_second, (rate) => figure(rate, 3)),
      ifKnown("Waiting for data", usage.data_wait, percent),
      ifKnown("CPU cores", usage.cpu_cores, (cores) => cores.toFixed(1)),
      ifKnown("Peak memory", usage.peak_memory, bytes),
      ifKnown("GPU busy", usage.gpu_percent, (busy) => percent(busy / 100)),
      ifKnown("Peak GPU memory", usage.peak_gpu_memory, bytes),
    ],
    "stats",
  );
}

/** @param {Schemas["TrialOverview"]} trial */
export function resourcesTab({ id, usage }) {
  const markers = markersOf(id)
    .toReversed()
    .flatMap(({ seconds, kind, text }) => (seconds === null ? [] : [{ x: seconds, kind, text }]));
  return loaded(load("/trials/{trial_id}/resources", { trial_id: id }), (curves) => {
    if (!curves.length)
      return h(
        "div.card",
        {},
        empty("Nothing has been sampled", h("p", {}, "Samples begin about a second after a trial starts.")),
      );
    const hosts = [...new Set(curves.flatMap(({ host }) => host ?? []))];
    const cards = Object.entries(MEASURES).map(([measure, [title, unit]]) => {
      const own = curves.filter((curve) => curve.measure === measure);
      const series = own.map(({ host, x, y }) => ({
        label: host ?? `Trial ${id}`,
        slot: Math.max(hosts.indexOf(host ?? ""), 0),
        x,
        y,
      }));
      const spec = { series, unit, markers, startsAtZero: true, across: { title: "Wall time", unit: "seconds" } };
      const rows = () =>
        own.flatMap(({ attempt, host, x, y }) => x.map((seconds, index) => [attempt, host, seconds, y[index]]));
      const save = () => saveCsv([["attempt", "host", "seconds", measure], ...rows()], measure);
      return own.length > 0 && chartCard({ title, chart: h("line-chart", { spec, tabindex: 0 }), saveCsv: save });
    });
    const legend =
      hosts.length > 1 &&
      h(
        "div.legend",
        {},
        hosts.map((host, slot) => h("span.keyed", {}, swatch(slot), host)),
      );
    return [totals(usage), legend, h("div.charts", {}, cards)];
  });
}
