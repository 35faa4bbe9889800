// How many samples have reached each rung of a halving search, and what became of them.

import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { load } from "../core/loading.js";
import { card, loaded } from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";

/** @typedef {Schemas["RungView"]} Rung */

/** @param {Rung} rung @param {number} most */
function outcomeBar(rung, most) {
  const parts = rung.is_last
    ? { good: rung.reached }
    : { active: rung.promoted, waiting: rung.waiting, idle: rung.stopped };
  const fills = Object.entries(parts).map(([tone, part]) =>
    h("span", { class: tone, style: { width: `${(part / most) * 100}%` } }),
  );
  return h("span.bar.stacked", { "aria-hidden": true }, fills);
}

/** @param {Schemas["ExperimentOverview"]} experiment */
export function rungsTab({ id, metric }) {
  return loaded(load("/experiments/{experiment_id}/rungs", { experiment_id: id }), ({ unit, rungs }) => {
    const most = Math.max(1, ...rungs.map(({ reached }) => reached));
    const unlessLast = (/** @type {"promoted" | "waiting" | "stopped"} */ key) => (/** @type {Rung} */ rung) =>
      rung.is_last ? null : rung[key];
    /** @type {import("../widgets/table.js").Column<Rung>[]} */
    const columns = [
      { title: "Bracket", value: ({ bracket }) => bracket + 1, cell: null },
      {
        title: `At ${unit}`,
        kind: "number",
        value: ({ position }) => position,
        cell: ({ position }) => count(position),
      },
      { title: "Outcome", kind: "growing untitled", cell: (rung) => outcomeBar(rung, most) },
      { title: "Reached", kind: "number", value: ({ reached }) => reached },
      { title: "Promoted", kind: "number", value: unlessLast("promoted") },
      { title: "Waiting", kind: "number", value: unlessLast("waiting") },
      { title: "Stopped", kind: "number", value: unlessLast("stopped") },
      { title: `Best ${metric}`, kind: "number", value: ({ best }) => best },
      { title: "Worst promoted", kind: "number", value: (rung) => rung.worst_promoted },
    ];
    const tones = { active: "Promoted", waiting: "Waiting", idle: "Stopped", good: "Finished" };
    const legend = Object.entries(tones).map(([tone, label]) =>
      h("span.keyed", {}, h("i.key", { class: tone }), label),
    );
    const brackets = [...Map.groupBy(rungs, ({ bracket }) => bracket + 1)];
    return [
      h(
        "div.toolbar",
        {},
        h("div.legend", {}, legend),
        h(
          "div.tools",
          {},
          csvButton("rungs", columns, () => rungs),
        ),
      ),
      brackets.map(([number, own]) =>
        card(`Bracket ${number}`, null, table(`Rungs of bracket ${number}`, columns, own)),
      ),
    ];
  });
}
