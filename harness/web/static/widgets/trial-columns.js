// The columns of any table whose trials come from several experiments.

import { h } from "../core/dom.js";
import { NOTHING, shown } from "../core/format.js";
import { batchesBar, experimentLink, trialBadges } from "./display.js";

/** @type {import("./table.js").Column<{trial: Schemas["TrialRow"], name: string | null}>[]} */
export const TRIAL_COLUMNS = [
  {
    title: "Experiment",
    value: ({ name }) => name,
    cell: ({ trial, name }) => experimentLink(trial.experiment_id, name),
  },
  { title: "State", value: ({ trial }) => trial.state, cell: ({ trial }) => h("span.inline", {}, trialBadges(trial)) },
  { title: "Batches", value: ({ trial }) => trial.batches, cell: ({ trial }) => batchesBar(trial, trial.state) },
  {
    title: "Best validation",
    kind: "number",
    value: ({ trial }) => trial.best_validation?.value,
    cell: ({ trial: { best_validation: best } }) =>
      best ? [h("span.muted", {}, `${best.metric} `), h("b", {}, shown(best.value))] : NOTHING,
  },
];
