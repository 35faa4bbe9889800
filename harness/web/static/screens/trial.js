// One trial.

import { markerLabel } from "../charts/markers.js";
import { everyItem, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, exactly, figure, leaves, NOTHING, plural, shown } from "../core/format.js";
import { load } from "../core/loading.js";
import { picked } from "../core/preferences.js";
import { href } from "../core/route.js";
import { trialButtons } from "../panels/actions.js";
import { checkpointsCard } from "../panels/checkpoints.js";
import { curvesOfOneTrial } from "../panels/curves.js";
import { failureNotice } from "../panels/failure.js";
import { familyTab } from "../panels/family.js";
import { logsTab } from "../panels/logs.js";
import { mediaTab } from "../panels/media.js";
import { resourcesTab } from "../panels/resources.js";
import { pager, paging } from "../widgets/controls.js";
import {
  batchesBar,
  card,
  experimentLink,
  facts,
  heading,
  isBusy,
  loaded,
  notice,
  sourceText,
  tabs,
  time,
  trialBadges,
} from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";

/** @typedef {Schemas["TrialOverview"]} Trial */
/** @template Row @typedef {import("../widgets/table.js").Column<Row>[]} Columns */

/** @param {Trial} trial */
function stats(trial) {
  const { best_validation: best, resumes, usage } = trial;
  return facts(
    [
      [
        `Best ${best?.metric ?? "validation"}`,
        best ? [shown(best.value), h("small.muted", {}, `at batch ${count(best.batches)}`)] : NOTHING,
      ],
      ["Batches", batchesBar(trial, trial.state)],
      isBusy(trial.state) && ["Time left", duration(trial.seconds_left)],
      usage.batches_per_second !== null && [
        "Speed",
        [figure(usage.batches_per_second, 3), h("small.muted", {}, "batches/s")],
      ],
      [
        "Resumes",
        [
          resumes.length,
          resumes.length > 0 &&
            h("small", { class: trial.exact ? "good" : "waiting" }, trial.exact ? "exact" : "not exact"),
        ],
      ],
      ["Restarts", trial.restarts],
    ],
    "stats",
  );
}

/** @param {Trial} trial */
function notices(trial) {
  const departure = trial.nondeterminism ?? trial.resumes.find(({ exact }) => !exact)?.summary;
  const skipped = trial.skipped_batches;
  return [
    failureNotice(trial) ?? (trial.message && notice("active", trial.message)),
    trial.waiting_for && notice("waiting", `Waiting. ${trial.waiting_for}`),
    departure && notice("waiting", h("b", {}, "Not exact: "), departure),
    trial.plateaued && notice("active", `It stopped early on a plateau, at batch ${count(trial.batches)}.`),
    skipped.length > 0 &&
      notice(
        "waiting",
        `It skipped ${plural(skipped.length, "batch", "batches")} that made the weights diverge: ${skipped.join(", ")}.`,
      ),
  ];
}

/** @param {Trial} trial */
function historyCard({ id }) {
  const page = paging(8, "events");
  const markers = load(
    "/trials/{trial_id}/markers",
    { trial_id: id, ...page },
    { slot: "table", renewed: "seldom" },
  ).data;
  /** @type {Columns<Schemas["Marker"]>} */
  const columns = [
    { title: "Event", value: ({ kind }) => kind, cell: ({ kind }) => markerLabel(kind) },
    { title: "Batch", kind: "number", value: ({ batches }) => batches, cell: ({ batches }) => count(batches) },
    { title: "Time", kind: "spaced muted", value: (marker) => marker.time, cell: (marker) => time(marker.time, true) },
    { title: "What happened", kind: "spaced wrap most", value: ({ text }) => text },
  ];
  const all = () => everyItem((part) => send("get", "/trials/{trial_id}/markers", { trial_id: id, ...part }));
  if (!markers?.total) return null;
  return card(
    "History",
    csvButton("history", columns, all),
    table("History", columns, markers.items),
    pager(page, markers.total, "events", "events"),
  );
}

/** @param {Trial} trial */
function detailsTab(trial) {
  /** @type {Columns<[string, unknown]>} */
  const settings = [
    { title: "Name", value: ([name]) => name },
    {
      title: "Value",
      kind: "wrap",
      value: ([, value]) => value,
      cell: ([, value]) => (value === null ? "null" : exactly(value)),
    },
  ];
  const hyperparameters = leaves(trial.hyperparameters);
  const latest = trial.latest_reports.flatMap(({ group, batches, metrics }) =>
    leaves(metrics)
      .filter(([name]) => name !== "batches" && name !== "epochs")
      .map(([name, value]) => ({ group, batches, name, value })),
  );
  /** @type {Columns<(typeof latest)[number]>} */
  const reports = [
    { title: "Metric", value: ({ name }) => name },
    { title: "Group", kind: "muted", value: ({ group }) => group },
    { title: "Batch", kind: "number", value: ({ batches }) => batches },
    { title: "Value", kind: "number wrap", value: ({ value }) => value },
  ];
  /** @type {Columns<Schemas["AttemptView"]>} */
  const attempts = [
    { title: "Attempt", kind: "tight number", value: ({ number }) => number },
    { title: "Outcome", value: ({ outcome, ended_at: end }) => outcome ?? (end ? "killed" : "running") },
    { title: "Started", value: (row) => row.started_at, cell: (row) => time(row.started_at, true) },
    { title: "Ended", value: (row) => row.ended_at, cell: (row) => time(row.ended_at, true) },
    {
      title: "Ran on",
      kind: "wrap",
      value: ({ hosts, devices }) => (hosts.length ? `${hosts.join(", ")}: ${devices.join(", ")}` : null),
    },
    { title: "Code version", kind: "number", value: (row) => row.code_version },
    {
      title: "Check of its resume",
      kind: "spaced wrap",
      value: ({ number }) => trial.resumes.find(({ attempt }) => attempt === number)?.summary,
    },
  ];
  const page = paging(25);
  return [
    h(
      "div.halves",
      {},
      card(
        "Hyperparameters",
        csvButton("hyperparameters", settings, () => hyperparameters),
        table("Hyperparameters", settings, hyperparameters),
      ),
      card(
        "Latest reports",
        csvButton("latest reports", reports, () => latest),
        table("Latest reports", reports, latest),
      ),
    ),
    card(
      "Attempts",
      csvButton("attempts", attempts, () => trial.attempt_history),
      table("Attempts", attempts, trial.attempt_history.toReversed().slice(page.offset, page.offset + page.limit)),
      pager(page, trial.attempts, "attempts"),
    ),
    card(
      "Setup",
      null,
      facts([
        ["Seed", trial.seed],
        ["Ranks", trial.ranks],
        ["Threads", trial.threads ?? NOTHING],
        trial.slurm_job !== null && ["Slurm job", trial.slurm_job],
        ["Working folder", h("code", {}, trial.working_folder)],
        ["TensorBoard", h("code", {}, trial.tensorboard)],
      ]),
    ),
  ];
}

/** @param {Trial} trial */
function view(trial) {
  const { id, experiment_id: experimentId, source } = trial;
  const experiment = load("/experiments/{experiment_id}", { experiment_id: experimentId }, { renewed: "seldom" }).data;
  const crumbs = [
    h("a", { href: href("/") }, "Experiments"),
    experimentLink(experimentId, experiment?.name ?? null),
    source && h("span", {}, sourceText(source)),
  ];
  const compare = h(
    "a.button",
    { href: href("/compare", { trials: [...new Set([...picked(), id])].join() }) },
    "Compare",
  );

  return [
    heading(crumbs, `Trial ${id}`, trialBadges(trial), [experiment && trialButtons(trial, experiment), compare]),
    notices(trial),
    stats(trial),
    tabs(`/trials/${id}`, [
      ["metrics", "Metrics", () => [curvesOfOneTrial(id), historyCard(trial)]],
      ["logs", "Logs", () => logsTab(trial)],
      ["media", "Images and text", () => mediaTab(trial)],
      ["resources", "Resources", () => resourcesTab(trial)],
      ["checkpoints", "Checkpoints", () => checkpointsCard({ trial: id })],
      ["forks", "Forks", () => familyTab(trial)],
      ["details", "Details", () => detailsTab(trial)],
    ]),
  ];
}

/** @param {number} id @returns {Page} */
export function trialScreen(id) {
  const trial = load("/trials/{trial_id}", { trial_id: id });
  return { title: `Trial ${id}`, view: loaded(trial, view), isLive: isBusy(trial.data?.state ?? "") };
}
