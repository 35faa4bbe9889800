// Parallel coordinates that filter the leaderboard, each hyperparameter against the metric, and their importance.

import { chartCard } from "../charts/chart-card.js";
import { extentOf } from "../charts/scales.js";
import "../charts/search-charts.js";
import { send } from "../core/api.js";
import { h } from "../core/dom.js";
import { saveCsv } from "../core/files.js";
import { count, figure } from "../core/format.js";
import { load } from "../core/loading.js";
import { route, setParams } from "../core/route.js";
import { button, iconButton } from "../widgets/controls.js";
import { ask, field } from "../widgets/dialogs.js";
import { card, empty, loaded } from "../widgets/display.js";
import { leaderboardCard, loadLeaderboard } from "./leaderboard.js";

/** @typedef {import("../charts/search-charts.js").Interval} Interval */
/** @typedef {Schemas["SearchSpace"]} Space */

const UNBOUNDED = 1e300;

/** @param {Interval[]} intervals @param {number} value */
function covers(intervals, value) {
  return intervals.some(({ low, high }) => low <= value && value <= high);
}

/** @param {Interval} interval */
function rangeText({ low, high }) {
  if (low <= -UNBOUNDED) return `up to ${figure(high, 3)}`;
  return high >= UNBOUNDED ? `from ${figure(low, 3)}` : `${figure(low, 3)} to ${figure(high, 3)}`;
}

/** @param {number} axes How many there are. @returns {Interval[]} */
function intervalsInTheUrl(axes) {
  const parsed = route()
    .params.getAll("within")
    .map((text) => text.split(":").map(Number));
  const valid = parsed.filter(
    (parts) =>
      parts.length === 3 &&
      parts.every(Number.isFinite) &&
      Number.isInteger(parts[0]) &&
      parts[0] >= 0 &&
      parts[0] < axes,
  );
  return valid.map(([axis, low, high]) => ({ axis, low, high }));
}

/** @param {Interval[]} intervals */
function asText(intervals) {
  return intervals.map(({ axis, low, high }) => `${axis}:${low}:${high}`);
}

/** @param {Schemas["ExperimentOverview"]} experiment */
export function searchSpaceTab(experiment) {
  const within = intervalsInTheUrl(experiment.varied + 1);
  const space = load("/experiments/{experiment_id}/search-space", { experiment_id: experiment.id });
  /** @param {number} axis @param {[number, number] | null} ends */
  function onfilter(axis, ends) {
    const others = within.filter((each) => each.axis !== axis);
    setParams({ within: asText(ends ? [...others, { axis, low: ends[0], high: ends[1] }] : others), page: null });
  }
  const save = () => saveSamples(experiment.id);
  return [
    loaded(space, (found) =>
      chartCard({
        title: "Parallel coordinates",
        chart: h(
          "div.scroller",
          {},
          h("parallel-chart", {
            spec: { space: found, within, onfilter },
            style: { minWidth: `${found.axes.length * 110}px` },
          }),
        ),
        saveCsv: save,
        footer: filterBar(found, within, onfilter),
        isWide: true,
      }),
    ),
    leaderboardCard(experiment, loadLeaderboard(experiment, asText(within))),
    h(
      "div.charts.pairs",
      {},
      experiment.varied > 1 && importanceCard(experiment),
      space.data && scatterPlots(space.data, within, save),
    ),
  ];
}

/** @param {number} experimentId */
async function saveSamples(experimentId) {
  const { axes, points } = await send("get", "/experiments/{experiment_id}/search-space", {
    experiment_id: experimentId,
    most: 20_000,
  });
  const rows = points.map(({ rank, trial_id: trial, coordinates }) => [
    rank,
    trial,
    ...coordinates.map((value, axis) => {
      const label = value === null ? undefined : axes[axis].labels[value];
      return label === undefined ? value : label.trim() && Number.isFinite(Number(label)) ? Number(label) : label;
    }),
  ]);
  saveCsv([["Rank", "Trial", ...axes.map(({ name }) => name)], ...rows], "samples");
}

/** @param {Space} space @param {Interval[]} within @param {(axis: number, ends: [number, number] | null) => void} onfilter */
function filterBar(space, within, onfilter) {
  const chips = [...Map.groupBy(within, ({ axis }) => axis)].map(([axis, own]) => {
    const { name, labels } = space.axes[axis];
    const kept = labels.length ? labels.filter((_, index) => covers(own, index)) : own.map(rangeText);
    const remove = iconButton("close", `Remove the filter on ${name}`, () => onfilter(axis, null), {
      class: "quiet square small",
    });
    return h("span.chip", { key: axis }, `${name}: ${kept.join(", ") || "none"}`, remove);
  });
  const isThinned = space.points.length < space.total;
  return h(
    "div.toolbar",
    {},
    button("Filter…", () => askForFilters(space, within), { class: "small" }),
    chips.length ? chips : h("span.muted", {}, "Or drag along an axis."),
    h(
      "div.tools.muted",
      {},
      isThinned && h("span", {}, `${count(space.points.length)} of ${count(space.total)} are drawn, evenly by rank.`),
      h("span.keyed", {}, "Best", h("i.ramp"), "Worst"),
    ),
  );
}

/** Offer the filters as a form, for those who do not drag. @param {Space} space @param {Interval[]} within */
function askForFilters({ axes, points }, within) {
  const rows = axes.map(({ name, labels }, axis) => {
    const own = within.filter((each) => each.axis === axis);
    if (labels.length) {
      const boxes = labels.map((label, index) =>
        h(
          "label.check",
          {},
          h("input", { type: "checkbox", name: `${axis}:${index}`, checked: covers(own, index) }),
          label,
        ),
      );
      return h("fieldset.toolbar", {}, h("legend", {}, name), boxes);
    }
    const extent = extentOf(points.map(({ coordinates }) => coordinates[axis] ?? Number.NaN));
    const inputs = ["from", "to"].map((word, end) => {
      const value = [own[0]?.low, own[0]?.high][end];
      const props = { name: `${word}${axis}`, type: "number", step: "any", placeholder: figure(extent[end], 3) };
      return field(`${name} ${word}`, h("input", { ...props, value: Math.abs(value) < UNBOUNDED ? value : "" }));
    });
    return h("div.pair", {}, inputs);
  });
  ask({
    title: "Filter the trials",
    body: rows,
    confirm: "Filter",
    async submit(typed) {
      const intervals = axes.flatMap(({ labels }, axis) => {
        const [from, to] = [typed[`from${axis}`], typed[`to${axis}`]];
        if (from || to) return [{ axis, low: from ? Number(from) : -UNBOUNDED, high: to ? Number(to) : UNBOUNDED }];
        return [...labels.keys()]
          .filter((index) => typed[`${axis}:${index}`])
          .map((index) => ({ axis, low: index, high: index }));
      });
      setParams({ within: asText(intervals), page: null });
    },
  });
}

/** @param {Space} space @param {Interval[]} within @param {() => unknown} save */
function scatterPlots(space, within, save) {
  return space.axes.slice(0, -1).map(({ name }, axis) =>
    chartCard({
      title: space.axes[space.axes.length - 1].name,
      subtitle: `by ${name}`,
      chart: h("scatter-chart", { spec: { space, within, axis } }),
      saveCsv: save,
    }),
  );
}

/** It is costly, so it is worked out again only as the search passes each twentieth. @param {Schemas["ExperimentOverview"]} experiment */
function importanceCard({ id, progress, state }) {
  const slot = `${Math.floor(progress * 20)} ${state === "COMPLETED"}`;
  const importance = load("/experiments/{experiment_id}/importance", { experiment_id: id }, { slot, renewed: "never" });
  const shares = Object.entries(importance.data?.shares ?? {}).sort((a, b) => b[1] - a[1]);
  if (!importance.data || !shares.length) {
    return card(
      "Importance",
      null,
      loaded(importance, ({ unknown_because: why }) => empty("Not known yet", h("p", {}, why))),
    );
  }
  const told = shares.map(([name, share]) => `${name} ${Math.round(share * 100)}%`).join(", ");
  return chartCard({
    title: "Importance",
    subtitle: `over ${count(importance.data.samples)} samples`,
    chart: h("share-chart", {
      spec: { shares },
      "aria-label": `Importance: ${told}`,
      style: { minHeight: `${shares.length * 22}px` },
    }),
    saveCsv: () => saveCsv([["Hyperparameter", "Share"], ...shares], "importance"),
  });
}
