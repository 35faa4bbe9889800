// One experiment.

import { assignSlots } from "../charts/colours.js";
import { h } from "../core/dom.js";
import { count, duration, NOTHING, plural } from "../core/format.js";
import { load } from "../core/loading.js";
import { href, param, setParams } from "../core/route.js";
import { experimentButtons } from "../panels/actions.js";
import { checkpointsCard } from "../panels/checkpoints.js";
import { curvesOfOneTrial, curvesPanel } from "../panels/curves.js";
import { failureNotice } from "../panels/failure.js";
import { idsOf, leaderboardCard, loadLeaderboard } from "../panels/leaderboard.js";
import { logsTab } from "../panels/logs.js";
import { mediaTab } from "../panels/media.js";
import { resourcesTab } from "../panels/resources.js";
import { rungsTab } from "../panels/rungs.js";
import { searchSpaceTab } from "../panels/search-space.js";
import { codeTab, configTab, provenanceTab } from "../panels/sources.js";
import { checkbox } from "../widgets/controls.js";
import {
  facts,
  heading,
  isBusy,
  loaded,
  notice,
  progressBar,
  result,
  sourceText,
  stateBadge,
  tabs,
  time,
  trialLink,
} from "../widgets/display.js";

/** @typedef {Schemas["ExperimentOverview"]} Experiment */

/** @param {Experiment} experiment */
function stats(experiment) {
  const { best, metric, trials, planned_trials: planned, searcher, repeats } = experiment;
  const kind = searcher === "single" ? "seeds" : repeats > 1 ? `${searcher}, on ${repeats} seeds` : searcher;
  return facts(
    [
      [
        `${repeats > 1 ? "Best mean" : "Best"} ${metric}`,
        best
          ? [
              result(best.value, best.std),
              experiment.is_a_search && h("small", {}, trialLink(best.trial_id, `trial ${best.trial_id}`)),
            ]
          : NOTHING,
      ],
      ["Progress", progressBar(experiment.progress, experiment.state)],
      isBusy(experiment.state) && ["Time left", duration(experiment.seconds_left)],
      experiment.is_a_search
        ? ["Trials", [count(trials), trials < planned && ` of ${count(planned)}`, h("small.muted", {}, kind)]]
        : ["Details and forks", trialLink(experiment.first_trial_id)],
      ["Created", time(experiment.created_at)],
      experiment.ended_at !== null && ["Ended", time(experiment.ended_at)],
    ],
    "stats",
  );
}

/** @param {Experiment} experiment */
function failure({ first_failed_trial_id: first, failed_trials: failed }) {
  const trial = first !== null && load("/trials/{trial_id}", { trial_id: first }, { renewed: "seldom" }).data;
  return (
    trial &&
    failureNotice(trial, failed > 1 ? `${plural(failed, "trial")} failed. This is why trial ${first} did` : undefined)
  );
}

/** The curves are those of the leaderboard's page. @param {Experiment} experiment */
function overviewTab(experiment) {
  if (!experiment.is_a_search) return curvesOfOneTrial(experiment.first_trial_id);
  const board = loadLeaderboard(experiment);
  const samples = (board.answer.data?.items ?? []).map(idsOf);
  const showsEachSeed = param("seeds") === "each";
  const groups = showsEachSeed ? samples.flat().map((id) => [id]) : samples;
  const slots = assignSlots(groups.map(([first]) => first));
  const subjects = groups.map((trials) => ({
    trials,
    slot: slots.get(trials[0]) ?? 0,
    label:
      trials.length > 3
        ? `Trial ${trials[0]} and ${trials.length - 1} more`
        : `${trials.length > 1 ? "Trials" : "Trial"} ${trials.join(", ")}`,
  }));
  const tools =
    experiment.repeats > 1 &&
    checkbox("Mean over seeds", !showsEachSeed, (checked) => setParams({ seeds: checked ? null : "each" }));

  return [
    subjects.length > 0 && curvesPanel({ subjects, tools, chartsInAPage: 3 }),
    leaderboardCard(experiment, board, showsEachSeed ? undefined : slots),
  ];
}

/** @param {Experiment} experiment */
function view(experiment) {
  const { id, name, state, labels, description, source, waiting_for: cause } = experiment;
  /** @param {(trial: Schemas["TrialOverview"]) => View} tab */
  const withItsTrial = (tab) =>
    loaded(load("/trials/{trial_id}", { trial_id: experiment.first_trial_id }, { renewed: "seldom" }), tab);
  const badges = [
    stateBadge(state),
    experiment.archived && h("span.badge.idle", {}, "Archived"),
    labels.map((label) => h("a.chip", { href: href("/", { label }) }, label)),
  ];
  const crumbs = [
    h("a", { href: href("/") }, "Experiments"),
    h("span", {}, `#${id}`, source && [", ", sourceText(source)]),
  ];
  return [
    heading(crumbs, name ?? `Experiment ${id}`, badges, experimentButtons(experiment)),
    description && h("p.description", {}, description),
    failure(experiment),
    cause && notice("waiting", `Waiting. ${cause}`),
    stats(experiment),
    tabs(`/experiments/${id}`, [
      ["overview", "Overview", () => overviewTab(experiment)],
      experiment.varied > 0 &&
        experiment.is_a_search && ["hyperparameters", "Hyperparameters", () => searchSpaceTab(experiment)],
      !experiment.is_a_search && ["logs", "Logs", () => withItsTrial(logsTab)],
      !experiment.is_a_search && ["media", "Images and text", () => withItsTrial(mediaTab)],
      !experiment.is_a_search && ["resources", "Resources", () => withItsTrial(resourcesTab)],
      experiment.has_rungs && ["rungs", "Rungs", () => rungsTab(experiment)],
      ["checkpoints", "Checkpoints", () => checkpointsCard({ experiment: id })],
      ["config", "Config", () => configTab(experiment)],
      ["code", "Code", () => codeTab(experiment)],
      ["provenance", "Provenance", () => provenanceTab(experiment)],
    ]),
  ];
}

/** @param {number} id @returns {Page} */
export function experimentScreen(id) {
  const experiment = load("/experiments/{experiment_id}", { experiment_id: id });
  return {
    title: experiment.data?.name ?? `Experiment ${id}`,
    view: loaded(experiment, view),
    isLive: isBusy(experiment.data?.state ?? ""),
  };
}
