// The tree of forks and warm starts that a trial belongs to.

import { everyItem, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { load } from "../core/loading.js";
import { MOST_COMPARED } from "../core/preferences.js";
import { href } from "../core/route.js";
import { button, pager, paging } from "../widgets/controls.js";
import { card, empty, loaded, trialLink } from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";
import { TRIAL_COLUMNS } from "../widgets/trial-columns.js";
import { fork } from "./actions.js";

/** @typedef {Schemas["Relative"]} Relative */

/** Draw a line down each level on which a sibling is still to come. @param {Relative[]} relatives @param {Relative} relative */
function branches(relatives, relative) {
  const later = relatives.slice(relatives.indexOf(relative) + 1);
  return Array.from({ length: relative.depth }, (_, index) => {
    const goesOn = later.find(({ depth }) => depth <= index + 1)?.depth === index + 1;
    return h("i.branch", { class: `${goesOn ? "through" : ""} ${index + 1 === relative.depth ? "elbow" : ""}` });
  });
}

/** @param {Relative} relative */
function originOf({ source }) {
  if (!source) return "From scratch";
  return { fork: `Fork at batch ${count(source.at_batch ?? 0)}`, resume: "Resumed", warm_start: "Warm start" }[
    source.kind
  ];
}

/** @param {Schemas["TrialOverview"]} trial */
export function familyTab({ id }) {
  const page = paging(100);
  return loaded(load("/trials/{trial_id}/family", { trial_id: id, ...page }), ({ items, total }) => {
    if (total === 1) {
      const advice = h(
        "p",
        {},
        "A fork branches off this trial at any batch, with another config, as for a cool-down or a sweep.",
      );
      return h(
        "div.card",
        {},
        empty(
          "No forks",
          advice,
          button("Fork this trial", () => fork(id), { class: "primary" }),
        ),
      );
    }
    /** @type {import("../widgets/table.js").Column<Relative>[]} */
    const columns = [
      {
        title: "Trial",
        kind: "tree",
        value: ({ trial }) => trial.id,
        cell: (row) => h("div", {}, branches(items, row), trialLink(row.trial.id)),
      },
      { title: "Parent", value: ({ source }) => source?.trial_id, cell: null },
      { title: "Origin", value: originOf },
      ...TRIAL_COLUMNS,
    ];
    const trials = items
      .slice(0, MOST_COMPARED)
      .map(({ trial }) => trial.id)
      .join();
    const all = () => everyItem((part) => send("get", "/trials/{trial_id}/family", { trial_id: id, ...part }));
    const tools = [
      h("a.button.small", { href: href("/compare", { trials }) }, "Compare these"),
      csvButton("forks", columns, all),
    ];
    const options = {
      key: (/** @type {Relative} */ row) => row.trial.id,
      isCurrent: (/** @type {Relative} */ row) => row.trial.id === id,
    };
    return card("Forks", tools, table("Forks", columns, items, options), pager(page, total, "trials"));
  });
}
