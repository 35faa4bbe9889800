// The list of experiments.

import { everyItem, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, NOTHING, percent } from "../core/format.js";
import { load } from "../core/loading.js";
import { home } from "../core/polling.js";
import { choiceParam, href, hrefWith, param, route, setParams } from "../core/route.js";
import { rowButton } from "../panels/actions.js";
import { checkbox, compareLink, pager, paging, pickBox, searchBox, select } from "../widgets/controls.js";
import {
  command,
  empty,
  experimentLink,
  heading,
  isBusy,
  loaded,
  progressBar,
  result,
  stateBadge,
  time,
} from "../widgets/display.js";
import { csvButton, orderIn, table } from "../widgets/table.js";

/** @typedef {Schemas["ExperimentRow"]} Row */

const STATES = /** @type {const} */ (["", "active", "paused", "completed", "failed", "canceled"]);

/** @param {Row} row */
function nameCell({ id, name, labels, description, waiting_for: cause }) {
  const chips = labels.map((label) =>
    h("a.chip", { href: hrefWith({ label, page: null }), title: `Only those labelled ${label}` }, label),
  );
  const remark = cause ? `Waiting. ${cause}` : description;
  return [
    h("span.inline", {}, experimentLink(id, name), chips),
    remark && h("small.remark", { class: cause && "waiting", title: remark }, remark),
  ];
}

/** @param {Row} row */
function trialsCell({ is_a_search: isASearch, trials, planned_trials: planned, searcher }) {
  if (!isASearch) return "1";
  return [
    count(trials),
    trials < planned && ` of ${count(planned)}`,
    h("small.remark", {}, searcher === "single" ? "seeds" : searcher),
  ];
}

/** @type {import("../widgets/table.js").Column<Row>[]} */
const COLUMNS = [
  {
    title: "Compare",
    kind: "tight untitled",
    cell: (row) => pickBox([row.best?.trial_id ?? row.first_trial_id], `the best trial of experiment ${row.id}`),
  },
  { title: "ID", sort: "id", kind: "tight number muted optional", value: ({ id }) => id, cell: ({ id }) => id },
  { title: "Name", sort: "name", kind: "lead", value: ({ name }) => name, cell: nameCell },
  { title: "Labels", value: ({ labels }) => labels.join(", "), cell: null },
  {
    title: "State",
    sort: "state",
    value: ({ state }) => state,
    cell: ({ state, progress }) => [
      stateBadge(state),
      state !== "COMPLETED" && h("small.remark.compact", {}, percent(progress)),
    ],
  },
  {
    title: "Progress",
    sort: "progress",
    kind: "optional",
    value: ({ progress }) => progress,
    cell: ({ progress, state }) => progressBar(progress, state),
  },
  { title: "Time left", sort: "seconds_left", kind: "number optional", cell: (row) => duration(row.seconds_left) },
  { title: "Seconds left", value: (row) => row.seconds_left, cell: null },
  { title: "Metric", value: ({ metric }) => metric, cell: null },
  {
    title: "Best",
    sort: "best",
    kind: "number",
    value: ({ best }) => best?.value,
    cell: ({ best, metric }) =>
      best ? [h("b", {}, result(best.value, best.std)), h("small.remark", {}, metric)] : NOTHING,
  },
  { title: "Trials", sort: "trials", kind: "number optional", value: ({ trials }) => trials, cell: trialsCell },
  {
    title: "Created",
    kind: "spaced optional muted",
    value: (row) => row.created_at,
    cell: (row) => time(row.created_at),
  },
  { title: "Actions", kind: "tight number untitled", cell: rowButton },
];

/** @param {string} chosen */
function labelMenu(chosen) {
  const options = { slot: home.status?.version, renewed: /** @type {const} */ ("never") };
  const inUse = home.status ? load("/labels", { limit: 200 }, options).data?.items : [];
  const labels = new Set(["", ...(inUse ?? []).map(({ label }) => label), chosen]);
  const choose = (/** @type {string} */ label) => setParams({ label, page: null });
  return select(
    "Label",
    [...labels].map((label) => [label, label || "Any label"]),
    chosen,
    choose,
  );
}

/** @param {boolean} isFiltered */
function nothingToList(isFiltered) {
  if (isFiltered) return empty("No experiment matches", h("a.button", { href: href("/") }, "Clear the filters"));
  return empty(
    "No experiments yet",
    h("p", {}, "Start one in a terminal, and it appears here by itself."),
    command("harness run -- python train.py"),
    command("harness experiment create const.yaml"),
    home.status &&
      h("p", {}, "This is the home ", h("code", {}, home.status.home), ". Archived experiments are listed apart."),
  );
}

/** @returns {Page} */
export function experimentsScreen() {
  const state = choiceParam("state", STATES);
  const filters = {
    search: param("search"),
    state: state || null,
    label: route().params.getAll("label"),
    archived: param("archived") === "1",
  };
  const order = orderIn(
    /** @type {const} */ (["id", "name", "state", "progress", "seconds_left", "best", "trials"]),
    true,
  );
  const page = paging(25);
  const listing = load("/experiments", { ...filters, ...order, ...page });
  const states = STATES.map(
    (each) => /** @type {[string, string]} */ ([each, each ? each[0].toUpperCase() + each.slice(1) : "Any state"]),
  );
  const all = () => everyItem((part) => send("get", "/experiments", { ...filters, ...order, ...part }));
  const isFiltered = Boolean(filters.search || state || filters.label.length || filters.archived);
  const toolbar = h(
    "header.toolbar",
    {},
    searchBox("search", "Search experiments"),
    select("State", states, state, (chosen) => setParams({ state: chosen, page: null })),
    labelMenu(param("label")),
    checkbox("Archived", filters.archived, (checked) => setParams({ archived: checked ? 1 : null, page: null })),
    h("div.tools", {}, compareLink(), csvButton("experiments", COLUMNS, all)),
  );
  const body = loaded(listing, ({ items, total }) => [
    total ? table("Experiments", COLUMNS, items, { order, key: ({ id }) => id }) : nothingToList(isFiltered),
    pager(page, total, "experiments"),
  ]);
  return {
    title: "Experiments",
    view: [
      heading(null, "Experiments", listing.data && h("span.muted", {}, count(listing.data.total))),
      h("section.card", {}, toolbar, body),
    ],
    isLive: listing.data?.items.some((row) => isBusy(row.state)),
  };
}
