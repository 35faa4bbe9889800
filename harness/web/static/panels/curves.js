// Every metric of some trials, with one set of controls. Experiments, trials and comparisons all show this.

import { chartCard } from "../charts/chart-card.js";
import { swatch } from "../charts/line-chart.js";
import { markerLabel } from "../charts/markers.js";
import { extentOf } from "../charts/scales.js";
import { meanAndSpread, meansOf, smoothed } from "../charts/statistics.js";
import { urlOf } from "../core/api.js";
import { h, inputOf, redraw } from "../core/dom.js";
import { saveUrl } from "../core/files.js";
import { load } from "../core/loading.js";
import { choiceParam, numberParam, param, setParams } from "../core/route.js";
import {
  button,
  checkbox,
  exportButton,
  iconButton,
  pager,
  paging,
  searchBox,
  segmented,
} from "../widgets/controls.js";
import { empty, loaded } from "../widgets/display.js";

/** One line of each chart: a trial, or the mean of several. @typedef {{label: string, slot: number, trials: number[]}} Subject */
/** @typedef {{subjects: Subject[], markers?: Schemas["Marker"][], chartsInAPage?: number, tools?: View}} Options */
/** @typedef {ReturnType<typeof settings>} Settings */

const MOST_TRIALS = 100;
const MOST_CHARTS = 12;
const MOST_SMOOTHING = 0.999;
const AXES = {
  batches: { title: "Batch", isWhole: true },
  epochs: { title: "Epoch" },
  seconds: { title: "Wall time", unit: /** @type {const} */ ("seconds") },
};

function settings() {
  const [low, high] = param("zoom").split(",").map(Number);
  return {
    axis: choiceParam("x", /** @type {const} */ (["batches", "epochs", "seconds"])),
    smoothing: Math.min(Math.max(numberParam("smoothing", 0), 0), MOST_SMOOTHING),
    isLog: param("log") === "1",
    ignoresOutliers: param("outliers") === "ignore",
    zoom: Number.isFinite(high - low) && low < high ? /** @type {[number, number]} */ ([low, high]) : null,
  };
}

/** The label in the legend that the pointer is on. */
let highlighted = "";

/** @param {Subject} subject */
function isHidden({ trials }) {
  return param("hide").split(",").includes(String(trials[0]));
}

/** Pointing at an entry fades the other lines, and pressing it hides its own. @param {Subject} subject */
function legendEntry(subject) {
  const { label, slot, trials } = subject;
  const others = param("hide")
    .split(",")
    .filter((id) => id && id !== String(trials[0]));
  const highlight = (/** @type {string} */ chosen) => () => {
    highlighted = chosen;
    redraw();
  };
  const onclick = () => setParams({ hide: (isHidden(subject) ? others : [...others, trials[0]]).join() });
  const props = { onclick, onpointerenter: highlight(label), onpointerleave: highlight("") };
  return h(
    "button.keyed",
    { key: label, type: "button", title: "Show or hide", "aria-pressed": !isHidden(subject), ...props },
    swatch(slot),
    label,
  );
}

/** @param {Options} options */
export function curvesPanel({ subjects, markers = [], chartsInAPage = MOST_CHARTS, tools }) {
  const everyTrial = subjects.flatMap(({ trials }) => trials);
  const trial = everyTrial.slice(0, MOST_TRIALS).sort((a, b) => a - b);
  const page = paging(param("metric") ? MOST_CHARTS : chartsInAPage, "charts");
  const chosen = settings();
  const query = { trial, search: param("metric"), ...page };
  const metrics = load("/metrics", query, { renewed: "seldom" });
  if (!metrics.data?.total) load("/metrics", query); // The first metric is eagerly awaited.
  const saveAll = () => saveUrl(urlOf("/reports.csv", { trial }), "reports.csv");
  const legend = [
    subjects.length > 1 && subjects.map(legendEntry),
    [...new Set(markers.map(({ kind }) => kind))].sort().map(markerLabel),
    everyTrial.length > MOST_TRIALS && h("span", {}, `Only the first ${MOST_TRIALS} trials are drawn.`),
  ];
  return h(
    "section.stack.curves",
    { "aria-label": "Curves" },
    toolbar(chosen, [tools, exportButton("CSV", "every report", saveAll)]),
    h("div.legend", {}, legend, metrics.data && pager(page, metrics.data.total, "metrics", "charts")),
    loaded(metrics, ({ items, total }) =>
      items.length
        ? charts(items, trial, { subjects: subjects.filter((each) => !isHidden(each)), markers }, chosen)
        : nothingToDraw(total),
    ),
  );
}

/** @param {number} total */
function nothingToDraw(total) {
  if (total) return null; // The page is past the last, which the pager says.
  if (param("metric"))
    return h(
      "div.card",
      {},
      empty("No metric matches", h("p", {}, "Try fewer letters, or several names, as in loss|accuracy.")),
    );
  const advice = "Curves appear here as soon as a trial reports a number. A script does so with harness.report.";
  return h("div.card", {}, empty("No metrics yet", h("p", {}, advice)));
}

/** @param {Settings} chosen @param {View} tools */
function toolbar({ axis, smoothing, isLog, ignoresOutliers, zoom }, tools) {
  // The slider's far half covers 0.97 to 0.999, which is what a long curve needs.
  const position = Math.log(1 - smoothing) / Math.log(1 - MOST_SMOOTHING);
  const oninput = (/** @type {Event} */ event) =>
    setParams({ smoothing: Number((1 - (1 - MOST_SMOOTHING) ** inputOf(event).valueAsNumber).toFixed(4)) || null });
  const slider = h("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.02,
    value: position,
    "aria-label": "Smoothing",
    "aria-valuetext": smoothing,
    oninput,
  });
  return h(
    "div.toolbar",
    {},
    segmented(
      "Horizontal axis",
      Object.entries(AXES).map(([name, { title }]) => [name, title]),
      axis,
      (x) => setParams({ x, zoom: null }),
    ),
    h(
      "label.slider",
      {},
      "Smoothing",
      slider,
      h("span.muted", {}, smoothing ? smoothing.toFixed(smoothing > 0.99 ? 3 : 2) : "off"),
    ),
    checkbox("Log scale", isLog, (checked) => setParams({ log: checked ? 1 : null })),
    checkbox("Ignore outliers", ignoresOutliers, (checked) => setParams({ outliers: checked ? "ignore" : null })),
    zoom
      ? button("Reset zoom", () => setParams({ zoom: null }), { class: "small" })
      : h("span.muted.optional", {}, "Drag to zoom"),
    h("div.tools", {}, tools, searchBox("metric", "Find a metric", "charts")),
  );
}

/** @param {Schemas["Metric"][]} metrics @param {number[]} trial @param {Options} options @param {Settings} chosen */
function charts(metrics, trial, { subjects, markers = [] }, chosen) {
  const { axis, zoom, isLog, ignoresOutliers } = chosen;
  const [group, name] = [metrics.map((each) => each.group), metrics.map((each) => each.name)];
  const parts = trial.length > 4 ? 200 : 500;
  const curves = load("/curves", { trial, group, name, axis, low: zoom?.[0], high: zoom?.[1], parts }, { slot: axis });
  const onzoom = (/** @type {number[] | null} */ ends) => setParams({ zoom: ends?.join() });
  return loaded(curves, (found) => {
    const marked = placed(markers, axis);
    const cards = metrics.map((metric) => {
      const own = found.filter((curve) => curve.group === metric.group && curve.name === metric.name);
      const series = subjects.flatMap((subject) => seriesOf(subject, own, chosen.smoothing) ?? []);
      const ofItsTrials = found.filter((curve) => own.some((each) => each.trial_id === curve.trial_id));
      const reach = extentOf(ofItsTrials.flatMap(({ x }) => [x[0], x[x.length - 1]]));
      const spec = {
        series,
        across: AXES[axis],
        isLog,
        ignoresOutliers,
        zoom,
        reach,
        highlighted,
        markers: marked,
        onzoom,
      };
      const id = `${metric.group}/${metric.name}`;
      const isWide = metrics.length === 1 || param("wide") === id;
      const resize = () => setParams({ wide: isWide ? null : id });
      return chartCard({
        title: metric.name,
        subtitle: metric.group,
        chart: h("line-chart", { spec, tabindex: 0, "aria-keyshortcuts": "ArrowLeft ArrowRight + - 0" }),
        saveCsv: () =>
          saveUrl(urlOf("/reports.csv", { trial, group: [metric.group], name: [metric.name] }), `${id}.csv`),
        tools:
          metrics.length > 1 &&
          iconButton(isWide ? "shrink" : "expand", `${isWide ? "Shrink" : "Enlarge"} ${id}`, resize, {
            class: "quiet square small optional",
          }),
        footer:
          !own.length &&
          !curves.isStale &&
          h(
            "p.muted.over",
            {},
            axis === "batches" || zoom
              ? "It has no report here."
              : `Its reports do not all tell their ${AXES[axis].title.toLowerCase()}.`,
          ),
        isWide,
      });
    });
    return h("div.charts", { class: cards.length % 3 && cards.length < 5 ? "pairs" : null }, cards);
  });
}

/**
 * @param {Subject} subject @param {Schemas["Curve"][]} curves @param {number} smoothing
 * @returns {import("../charts/line-chart.js").Series | null}
 */
function seriesOf({ label, slot, trials }, curves, smoothing) {
  const own = curves.filter((curve) => trials.includes(curve.trial_id));
  if (!own.length) return null;
  const raw = own.map(({ x, y }) => ({ x, y }));
  const common = { label, slot, notFinite: own.flatMap((curve) => curve.not_finite) };
  if (trials.length > 1) {
    const lines = own.map((curve) => (smoothing ? smoothed(curve, smoothing) : meansOf(curve)));
    return { ...common, ...meanAndSpread(lines), behind: raw };
  }
  return smoothing ? { ...common, ...smoothed(own[0], smoothing), behind: raw } : { ...common, ...raw[0] };
}

/** @param {Schemas["Marker"][]} markers @param {Settings["axis"]} axis */
function placed(markers, axis) {
  return markers.toReversed().flatMap(({ kind, text, ...position }) => {
    const x = position[axis];
    return x === null ? [] : [{ x, kind, text: `at batch ${position.batches}: ${text}` }];
  });
}

/** Return a trial's markers, as far as a chart has room for them. @param {number} trialId */
export function markersOf(trialId) {
  return load("/trials/{trial_id}/markers", { trial_id: trialId, limit: 300 }, { renewed: "seldom" }).data?.items ?? [];
}

/** @param {number} id */
export function curvesOfOneTrial(id) {
  return curvesPanel({
    subjects: [{ label: `Trial ${id}`, slot: 0, trials: [id] }],
    markers: markersOf(id),
  });
}
