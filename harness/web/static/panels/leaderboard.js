// An experiment's samples as a table.

import { swatch } from "../charts/line-chart.js";
import { everyItem, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, NOTHING, shown } from "../core/format.js";
import { load } from "../core/loading.js";
import { choiceParam, setParams } from "../core/route.js";
import { compareLink, pager, paging, pickBox, select } from "../widgets/controls.js";
import { batchesBar, card, empty, loaded, result, trialBadges, trialLink } from "../widgets/display.js";
import { csvButton, orderIn, table } from "../widgets/table.js";

/** @typedef {Schemas["ExperimentOverview"]} Experiment */
/** @typedef {Schemas["SampleRow"]} Sample */

const PAGE_SIZES = ["10", "25", "50"];

/** @param {Sample} sample */
export function idsOf({ trials }) {
  return trials.map(({ id }) => id).sort((a, b) => a - b);
}

/** Load the page that the URL names. @param {Experiment} experiment @param {string[]} within */
export function loadLeaderboard(experiment, within = []) {
  const axes = Array.from({ length: experiment.varied + 1 }, (_, axis) => String(axis));
  const order = orderIn(["rank", "trial", ...axes]);
  const page = paging(Number(choiceParam("rows", PAGE_SIZES)));
  const query = { experiment_id: experiment.id, within, ...order };
  return { order, page, query, answer: load("/experiments/{experiment_id}/leaderboard", { ...query, ...page }) };
}

/**
 * @param {Experiment} experiment @param {string[]} names @param {Map<number, number>} [slots]
 * @returns {import("../widgets/table.js").Column<Sample>[]}
 */
function columnsOf({ metric, repeats }, names, slots) {
  /** @param {Sample} sample */
  function trialsCell(sample) {
    const slot = slots?.get(idsOf(sample)[0]);
    const links = sample.trials.map(({ id, best_validation: best }) =>
      repeats > 1 ? h("span", {}, trialLink(id), h("small.muted", {}, ` ${shown(best?.value, 4)}`)) : trialLink(id),
    );
    return h("span.inline", {}, slot !== undefined && swatch(slot), links);
  }
  /** @param {Sample} sample */
  const slowest = ({ trials }) => trials.reduce((a, b) => (b.batches < a.batches ? b : a));
  /** @param {Sample} sample */
  const unlike = ({ trials }) => [...new Map(trials.map((t) => [`${t.state} ${t.diverged} ${t.exact}`, t])).values()];
  /** @param {Sample} sample */
  const lack = ({ results }) =>
    results > 0 && results < repeats && h("small.muted", {}, ` (${results} of ${repeats} seeds)`);
  /** @type {import("../widgets/table.js").Column<Sample>[]} */
  const spread = [
    { title: "Standard deviation", value: ({ std }) => std, cell: null },
    { title: "Seeds", value: ({ results }) => results, cell: null },
  ];
  return [
    {
      title: "Compare",
      kind: "tight untitled",
      cell: (sample) => pickBox(idsOf(sample), `trial ${idsOf(sample).join(", ")}`),
    },
    { title: "Rank", sort: "rank", kind: "tight number", value: ({ rank }) => rank },
    {
      title: repeats > 1 ? "Trials" : "Trial",
      sort: "trial",
      kind: repeats > 1 ? "wrap" : "",
      value: (sample) => idsOf(sample).join(" "),
      cell: trialsCell,
    },
    {
      title: repeats > 1 ? `Mean best ${metric}` : `Best ${metric}`,
      sort: String(names.length),
      kind: "number",
      value: ({ mean }) => mean,
      cell: (sample) => (sample.mean === null ? NOTHING : [h("b", {}, result(sample.mean, sample.std)), lack(sample)]),
    },
    ...(repeats > 1 ? spread : []),
    {
      title: "State",
      kind: "spaced",
      value: ({ trials }) => [...new Set(trials.map(({ state }) => state))].join(" "),
      cell: (sample) => h("span.inline", {}, unlike(sample).map(trialBadges)),
    },
    {
      title: "Batches",
      value: (sample) => slowest(sample).batches,
      cell: (sample) => batchesBar(slowest(sample), slowest(sample).state),
    },
    ...names.map((title, axis) => ({
      title,
      sort: String(axis),
      kind: "number",
      value: (/** @type {Sample} */ { values }) => values[axis],
      cell: (/** @type {Sample} */ { values }) =>
        h("span", { title: JSON.stringify(values[axis]) }, values[axis] === null ? "null" : shown(values[axis], 3)),
    })),
  ];
}

/** @param {Experiment} experiment @param {ReturnType<typeof loadLeaderboard>} board @param {Map<number, number>} [slots] */
export function leaderboardCard(experiment, { order, page, query, answer }, slots) {
  const columns = columnsOf(experiment, answer.data?.hyperparameters ?? [], slots);
  const all = () => everyItem((part) => send("get", "/experiments/{experiment_id}/leaderboard", { ...query, ...part }));
  const sizes = PAGE_SIZES.map((size) => /** @type {[string, string]} */ ([size, `${size} rows`]));
  const tools = [
    compareLink(),
    query.within.length > 0 && answer.data && h("span.muted", {}, `${count(answer.data.total)} within the filters`),
    (answer.data?.total ?? 0) > 10 &&
      select("Rows in a page", sizes, String(page.limit), (rows) => setParams({ rows, page: null })),
    csvButton("leaderboard", columns, all),
  ];
  const body = loaded(answer, ({ items, total }) => [
    total
      ? table("Leaderboard", columns, items, { order, key: (sample) => idsOf(sample)[0] })
      : empty("No trial is within the filters", h("p", {}, "Widen one, or take it off.")),
    pager(page, total, experiment.repeats > 1 ? "samples" : "trials"),
  ]);
  return card("Leaderboard", tools, body);
}
