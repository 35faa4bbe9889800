// Any trials on shared charts, with what differs among them.

import { assignSlots } from "../charts/colours.js";
import { swatch } from "../charts/line-chart.js";
import { h } from "../core/dom.js";
import { exactly } from "../core/format.js";
import { load } from "../core/loading.js";
import { MOST_COMPARED, picked, setPicked } from "../core/preferences.js";
import { href, numberParam, param, setParams } from "../core/route.js";
import { curvesPanel } from "../panels/curves.js";
import { checkbox, iconButton, pager, paging, select } from "../widgets/controls.js";
import { card, empty, heading, isBusy, loaded, notice, trialLink } from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";
import { TRIAL_COLUMNS } from "../widgets/trial-columns.js";

/** @typedef {Schemas["ComparedTrial"]} Compared */

/** @param {string} name */
function shortened(name) {
  return name.length > 44 ? `${name.slice(0, 14)}…${name.slice(-28)}` : name;
}

/** @param {string} text */
function idsIn(text) {
  return [...new Set(text.match(/\d{1,15}/g)?.map(Number))].filter(Boolean);
}

/** @param {number[]} ids */
function choose(ids) {
  setParams({ trials: [...new Set(ids)].join(), against: null });
  setPicked(ids);
}

/** @param {number[]} ids */
function addForm(ids) {
  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.target);
    choose([...ids, ...idsIn(String(new FormData(form).get("ids")))]);
    form.reset();
  }
  const input = h("input", {
    name: "ids",
    placeholder: "Trial ids, as in 3, 17",
    "aria-label": "Trials to add",
    pattern: "[0-9, #]+",
    required: true,
  });
  return h("form.inline", { onsubmit }, input, h("button.button", {}, "Add"));
}

/** @param {Compared[]} trials @param {(row: Compared) => number} slotOf */
function trialsCard(trials, slotOf) {
  const without = (/** @type {number} */ id) =>
    choose(trials.map(({ trial }) => trial.id).filter((each) => each !== id));
  /** @type {import("../widgets/table.js").Column<Compared>[]} */
  const columns = [
    {
      title: "Trial",
      value: ({ trial }) => trial.id,
      cell: (row) => h("span.inline", {}, swatch(slotOf(row)), trialLink(row.trial.id)),
    },
    ...TRIAL_COLUMNS,
    { title: "Seed", kind: "number muted", value: ({ seed }) => seed, cell: ({ seed }) => seed },
    {
      title: "Remove",
      kind: "tight untitled",
      cell: ({ trial }) => iconButton("close", `Remove trial ${trial.id}`, () => without(trial.id)),
    },
  ];
  return card(
    "Trials",
    csvButton("trials", columns, () => trials),
    table("Trials", columns, trials, { key: ({ trial }) => trial.id }),
  );
}

/** Values that differ from the first trial's are marked. @param {string} title @param {Schemas["Difference"][]} rows @param {Compared[]} trials */
function differencesCard(title, rows, trials) {
  if (!rows.length) return card(title, h("span.muted", {}, "The same in all"));
  /** @type {import("../widgets/table.js").Column<Schemas["Difference"]>[]} */
  const columns = trials.map(({ trial }, index) => ({
    title: `Trial ${trial.id}`,
    kind: "wrap",
    value: ({ values }) => values[index],
    cell: ({ values }) =>
      h(JSON.stringify(values[index]) === JSON.stringify(values[0]) ? "span" : "mark", {}, exactly(values[index])),
  }));
  columns.unshift({ title: "Differs in", kind: "label", value: ({ name }) => name });
  return card(
    title,
    csvButton(title.toLowerCase(), columns, () => rows),
    table(title, columns, rows),
  );
}

/** @param {Schemas["FileChange"]} file */
function patchOf({ name, change, patch }) {
  /** @type {Record<string, string>} */
  const kinds = { "+": "added", "-": "removed", "@": "muted" };
  const lines = patch
    ?.split("\n")
    .slice(2)
    .map((line) => h("div", { class: kinds[line[0]] }, line || " "));
  const body = lines
    ? h("pre.patch", { tabindex: 0 }, lines)
    : h("p.muted.padded", {}, "It is private, large or no text, so its lines are not shown.");
  return h(
    "details",
    { key: name, open: Boolean(lines && lines.length < 300) },
    h("summary", {}, h("code", {}, name), h("span.muted", {}, ` is ${change}`)),
    body,
  );
}

/** @param {Compared[]} trials */
function codeCard(trials) {
  const others = trials.filter(({ code }, index) => index > 0 && code === index).map(({ trial }) => trial.id);
  if (!others.length) return card("Code", h("span.muted", {}, "The same in all"));
  const [first, page] = [trials[0].trial.id, paging(10, "files")];
  const other = others.find((id) => id === numberParam("against", 0)) ?? others[0];
  const options = others.map((id) => /** @type {[string, string]} */ ([`${id}`, `From trial ${first} to trial ${id}`]));
  const changes = load(
    "/trials/{trial_id}/code-changes/{other_id}",
    { trial_id: first, other_id: other, ...page },
    { renewed: "never" },
  );
  const menu = select("Code to compare", options, String(other), (against) => setParams({ against, files: null }));
  return card(
    "Code",
    menu,
    loaded(changes, ({ items, total }) => [items.map(patchOf), pager(page, total, "files", "files")]),
  );
}

/** @param {Schemas["Comparison"]} comparison */
function view({ trials, missing, hyperparameters, config, provenance }) {
  const lack =
    missing.length > 0 && notice("waiting", `There is no trial ${missing.join(" or ")}. It may have been deleted.`);
  if (!trials.length) return lack;
  const hasRepeats = trials.some(({ setting }, index) => setting !== index);
  const takesMeans = hasRepeats && param("seeds") === "mean";
  const leaderOf = (/** @type {Compared} */ row) => (takesMeans ? trials[row.setting] : row).trial.id;
  const groups = Map.groupBy(trials, leaderOf);
  const slots = assignSlots([...groups.keys()]);
  const subjects = [...groups].map(([leader, own]) => {
    const ids = own.map(({ trial }) => trial.id);
    return {
      trials: ids,
      slot: slots.get(leader) ?? 0,
      label: `${ids.length > 1 ? "Trials" : "Trial"} ${ids.join(", ")} · ${shortened(own[0].name ?? "")}`,
    };
  });
  const tools =
    hasRepeats && checkbox("Mean over seeds", takesMeans, (checked) => setParams({ seeds: checked ? "mean" : null }));
  return [
    lack,
    trialsCard(trials, (row) => slots.get(leaderOf(row)) ?? 0),
    curvesPanel({ subjects, tools }),
    trials.length > 1 && [
      differencesCard("Hyperparameters", hyperparameters, trials),
      differencesCard("Config", config, trials),
      differencesCard("Commit and packages", provenance, trials),
      codeCard(trials),
    ],
  ];
}

/** @returns {Page} */
export function compareScreen() {
  const ids = idsIn(param("trials"));
  if (ids.length && picked().join() !== ids.slice(0, MOST_COMPARED).join()) queueMicrotask(() => setPicked(ids));
  const comparison = ids.length ? load("/comparison", { trial: ids.slice(0, MOST_COMPARED) }) : null;
  const advice = h(
    "p",
    {},
    "Tick the boxes of experiments, or of the trials on a leaderboard. Or add trials by their ids above.",
  );
  const nothing = empty(
    "No trials are picked",
    advice,
    h("a.button.primary", { href: href("/") }, "Pick from the experiments"),
  );
  return {
    title: "Compare",
    view: [
      heading(null, "Compare", null, addForm(ids)),
      ids.length > MOST_COMPARED &&
        notice("waiting", `Only the first ${MOST_COMPARED} of these ${ids.length} trials are compared.`),
      comparison ? loaded(comparison, view) : h("div.card", {}, nothing),
    ],
    isLive: comparison?.data?.trials.some(({ trial }) => isBusy(trial.state)),
  };
}
