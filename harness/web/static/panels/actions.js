// The buttons that steer an experiment or a trial, with the dialogs that come first.

import { send } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { followAnAction, withoutPolling } from "../core/polling.js";
import { href, route } from "../core/route.js";
import { button, iconButton } from "../widgets/controls.js";
import { ask, field, toast } from "../widgets/dialogs.js";
import { isBusy } from "../widgets/display.js";
import { icon } from "../widgets/icons.js";

/** @typedef {Schemas["ExperimentRow"]} Experiment */

/** @param {string} message @param {string[]} notes */
async function done(message, notes = []) {
  toast(message);
  for (const note of notes) toast(note, "note");
  await followAnAction();
}

/** @param {{id: number, name: string | null}} experiment */
function named({ id, name }) {
  return h("p.subject", {}, h("span.muted", {}, `#${id} `), name);
}

/** @param {Experiment} experiment */
async function pause(experiment) {
  const which = { experiment_id: experiment.id };
  async function submit() {
    await send("post", "/experiments/{experiment_id}/pause", which);
    await done(`Pausing experiment ${experiment.id}.`);
  }
  const { notes } = await send("get", "/experiments/{experiment_id}/pause", which);
  if (!notes.length) return submit();
  const body = [named(experiment), notes.map((note) => h("p", {}, note))];
  ask({ title: "Pause, and lose its work?", body, confirm: "Pause", isDestructive: true, submit });
}

/** @param {Experiment} experiment */
async function activate({ id }) {
  await send("post", "/experiments/{experiment_id}/activate", { experiment_id: id });
  await done(`Activated experiment ${id}.`);
}

/** @param {Experiment} experiment @param {"cancel" | "kill"} verb */
async function end(experiment, verb) {
  const { notes } = await send("get", "/experiments/{experiment_id}/pause", { experiment_id: experiment.id });
  const effect = {
    cancel: `Its trials ${notes.length ? "" : "save a checkpoint and "}end. You can continue it later.`,
    kill: "Its trials end at once, and lose what they have trained since their last checkpoints.",
  };
  const Verb = verb === "cancel" ? "Cancel" : "Kill";
  ask({
    title: `${Verb} this experiment?`,
    body: [named(experiment), h("p", {}, effect[verb]), verb === "cancel" && notes.map((note) => h("p", {}, note))],
    confirm: `${Verb} experiment`,
    isDestructive: true,
    async submit() {
      await send("post", `/experiments/{experiment_id}/${verb}`, { experiment_id: experiment.id });
      await done(`${Verb}ing experiment ${experiment.id}.`);
    },
  });
}

/** @param {Experiment} experiment */
function remove(experiment) {
  const loss = `This deletes its ${plural(experiment.trials, "trial")}, with all checkpoints, logs and metrics. It cannot be undone.`;
  ask({
    title: "Delete this experiment?",
    body: [named(experiment), h("p", {}, loss)],
    confirm: "Delete experiment",
    isDestructive: true,
    async submit() {
      const { notes } = await withoutPolling(() =>
        send("delete", "/experiments/{experiment_id}", { experiment_id: experiment.id }),
      );
      if (route().path.slice(0, 2).join() === `experiments,${experiment.id}`) history.replaceState(null, "", href("/"));
      redraw();
      await done(`Deleted experiment ${experiment.id}.`, notes);
    },
  });
}

/** @param {number} id @param {Schemas["ExperimentChanges"]} changes @param {string} message */
export async function change(id, changes, message) {
  await send("patch", "/experiments/{experiment_id}", { experiment_id: id }, changes);
  await done(message);
}

/** @param {Experiment} experiment */
function edit({ id, name, description, labels }) {
  const joined = labels.join(", ");
  ask({
    title: `Edit experiment ${id}`,
    body: [
      field("Name", h("input", { name: "name", value: name, required: true, maxlength: 1000 })),
      field("Description", h("textarea", { name: "description", value: description, rows: 3, maxlength: 10_000 })),
      field("Labels", h("input", { name: "labels", value: joined }), "Put commas between them."),
    ],
    confirm: "Save",
    submit(typed) {
      // Only what was edited is sent, since a field cannot hold every text as it is: a label may have a comma.
      const changes = {
        name: typed.name === name?.replace(/[\r\n]/g, "") ? null : typed.name,
        description: typed.description === (description ?? "") ? null : typed.description,
        labels:
          typed.labels === joined
            ? null
            : [
                ...new Set(
                  typed.labels
                    .split(",")
                    .map((each) => each.trim())
                    .filter(Boolean),
                ),
              ],
      };
      return change(id, changes, `Saved experiment ${id}.`);
    },
  });
}

/** @param {Schemas["EditableConfig"]} offered */
function configField({ yaml, has_its_shells_variables: hasVariables }) {
  const variables = hasVariables
    ? "It runs with the Python and the variables that it was submitted with."
    : "It runs with its own Python and paths. It forgot its shell's other variables when it ended, so put any that it needs under environment.environment_variables.";
  const editor = h("textarea.code", {
    name: "config",
    value: yaml,
    rows: Math.min(yaml.split("\n").length + 1, 16),
    spellcheck: "false",
    wrap: "off",
  });
  const secrets = yaml.includes("********") && " A secret that you leave as ******** keeps its value.";
  return [h("small.muted", {}, variables, secrets), field("Config", editor)];
}

/** @param {Experiment} experiment */
async function goOn(experiment) {
  const which = { experiment_id: experiment.id };
  const offered = await send("get", "/experiments/{experiment_id}/continue", which);
  const lever = /^(single|grid)$/.test(experiment.searcher) ? "its length" : "max_trials";
  const hint = experiment.state === "COMPLETED" ? ` It has completed, so raise ${lever} under searcher.` : "";
  ask({
    title: "Continue this experiment",
    body: [named(experiment), h("p", {}, `It trains on from its last checkpoints.${hint}`), configField(offered)],
    confirm: "Continue",
    isWide: true,
    async submit({ config }) {
      const { notes } = await send("post", "/experiments/{experiment_id}/continue", which, { config });
      await done(`Continued experiment ${experiment.id}.`, notes);
    },
  });
}

/** @param {number} trialId @param {number} [batch] */
export async function fork(trialId, batch) {
  const which = { trial_id: trialId };
  const offered = await send("get", "/trials/{trial_id}/fork", which);
  const batchInput = h("input", {
    name: "batch",
    type: "number",
    min: 0,
    step: 1,
    value: batch,
    placeholder: "Its newest checkpoint",
  });
  ask({
    title: `Fork trial ${trialId}`,
    body: [
      field(
        "At batch",
        batchInput,
        "Any batch that it has trained will do. The length under searcher counts from the parent's start, so raise it to train past the parent's end.",
      ),
      configField(offered),
      h("label.check", {}, h("input", { type: "checkbox", name: "paused" }), "Create it paused"),
    ],
    confirm: "Fork",
    isWide: true,
    async submit(typed) {
      const request = {
        at_batch: typed.batch ? Number(typed.batch) : null,
        config: typed.config,
        paused: Boolean(typed.paused),
      };
      const forked = await send("post", "/trials/{trial_id}/fork", which, request);
      location.hash = href(`/experiments/${forked.experiment_id}`);
      await done(`Created experiment ${forked.experiment_id}, from batch ${count(forked.at_batch)}.`, forked.notes);
    },
  });
}

/** @param {number} trialId */
function killTrial(trialId) {
  ask({
    title: `Kill trial ${trialId}?`,
    body: h("p", {}, "It ends at once, without a checkpoint. The rest of its search goes on."),
    confirm: "Kill trial",
    isDestructive: true,
    async submit() {
      await send("post", "/trials/{trial_id}/kill", { trial_id: trialId });
      await done(`Killed trial ${trialId}.`);
    },
  });
}

/** @param {number} trialId */
function forkButton(trialId) {
  return button([icon("fork"), "Fork"], () => fork(trialId), { key: "fork" });
}

/** @param {Experiment} experiment @param {string} action @param {View} label @param {() => unknown} run */
function ifAllowed(experiment, action, label, run, kind = "") {
  return experiment.actions.includes(action) && button(label, run, { key: action, class: kind });
}

/** @param {Experiment} experiment */
function steeringButtons(experiment) {
  return [
    ifAllowed(experiment, "pause", [icon("pause"), "Pause"], () => pause(experiment), "primary"),
    ifAllowed(experiment, "activate", [icon("play"), "Activate"], () => activate(experiment), "primary"),
    ifAllowed(experiment, "continue", "Continue", () => goOn(experiment)),
    ifAllowed(experiment, "cancel", "Cancel", () => end(experiment, "cancel")),
    ifAllowed(experiment, "kill", "Kill", () => end(experiment, "kill"), "dangerous"),
  ];
}

/** @param {Experiment} experiment */
function archiveButtons(experiment, kind = "") {
  const { id } = experiment;
  return [
    ifAllowed(
      experiment,
      "archive",
      "Archive",
      () => change(id, { archived: true }, `Archived experiment ${id}.`),
      kind,
    ),
    ifAllowed(
      experiment,
      "unarchive",
      "Unarchive",
      () => change(id, { archived: false }, `Unarchived experiment ${id}.`),
      kind,
    ),
  ];
}

/** @param {Experiment} experiment */
export function experimentButtons(experiment) {
  return [
    steeringButtons(experiment),
    !experiment.is_a_search && forkButton(experiment.first_trial_id),
    button("Edit", () => edit(experiment), { key: "edit" }),
    archiveButtons(experiment),
    ifAllowed(experiment, "delete", "Delete", () => remove(experiment), "dangerous"),
  ];
}

/** The one action that a row of the list has room for. @param {Experiment} experiment */
export function rowButton(experiment) {
  const { id, actions } = experiment;
  if (actions.includes("pause")) return iconButton("pause", `Pause experiment ${id}`, () => pause(experiment));
  if (actions.includes("activate")) return iconButton("play", `Activate experiment ${id}`, () => activate(experiment));
  return archiveButtons(experiment, "quiet small");
}

/** A trial that is alone in its experiment is steered as that is. @param {Schemas["TrialOverview"]} trial @param {Experiment} experiment */
export function trialButtons({ id, state }, experiment) {
  if (!experiment.is_a_search) return [steeringButtons(experiment), forkButton(id)];
  const canBeKilled = isBusy(state) || state === "PAUSED";
  return [forkButton(id), canBeKilled && button("Kill", () => killTrial(id), { key: "kill", class: "dangerous" })];
}
