// Who holds each slot, and who waits.

import { everyItem, send } from "../core/api.js";
import { h, inputOf } from "../core/dom.js";
import { count, NOTHING } from "../core/format.js";
import { load } from "../core/loading.js";
import { change } from "../panels/actions.js";
import { pager, paging } from "../widgets/controls.js";
import { reportingErrors } from "../widgets/dialogs.js";
import {
  batchesBar,
  card,
  command,
  empty,
  experimentLink,
  facts,
  heading,
  loaded,
  trialLink,
} from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";

/** @typedef {Schemas["WaitingExperiment"]} Waiting */
/** @typedef {{slot: string, holder?: Schemas["RunningTrial"]}} Slot */

/** @param {{experiment_id: number, priority: number}} row */
function priorityForm({ experiment_id: id, priority }) {
  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    /** @type {Element} */ (event.target).querySelector("input")?.removeAttribute("data-is-edited");
    const chosen = Number(new FormData(/** @type {HTMLFormElement} */ (event.target)).get("priority"));
    reportingErrors(() => change(id, { priority: chosen }, `Experiment ${id} has priority ${chosen}.`));
  }
  const oninput = (/** @type {Event} */ event) => inputOf(event).toggleAttribute("data-is-edited", true);
  const props = {
    name: "priority",
    type: "number",
    min: 0,
    step: 1,
    required: true,
    "aria-label": `Priority of experiment ${id}`,
  };
  return h(
    "form.inline",
    { onsubmit },
    h("input.narrow", { ...props, value: priority, oninput }),
    h("button.button.small", {}, "Set"),
  );
}

/** @param {Schemas["RunningTrial"]} holder */
function remarkOn({ waiting_for: cause, is_stopping: isStopping, is_preemptible: isPreemptible, slots }) {
  if (cause || isStopping) return cause ?? "Stopping";
  return isPreemptible || !slots.length ? null : "It is not paused for others. resources.preemptible can allow that.";
}

/** @type {import("../widgets/table.js").Column<Slot>[]} */
const SLOT_COLUMNS = [
  { title: "Slot", value: ({ slot }) => slot, cell: ({ slot }) => h("code", {}, slot) },
  {
    title: "Experiment",
    value: ({ holder }) => holder?.name,
    cell: ({ holder }) =>
      holder ? experimentLink(holder.experiment_id, holder.name) : h("span.badge.good", {}, "Free"),
  },
  {
    title: "Trial",
    kind: "optional",
    value: ({ holder }) => holder?.trial_id,
    cell: ({ holder }) => holder && trialLink(holder.trial_id),
  },
  {
    title: "Batches",
    kind: "optional",
    value: ({ holder }) => holder?.batches,
    cell: ({ holder }) => holder && batchesBar(holder, "RUNNING"),
  },
  {
    title: "Note",
    kind: "wrap muted optional",
    value: ({ holder }) => holder && remarkOn(holder),
    cell: ({ holder }) => holder && (remarkOn(holder) ?? NOTHING),
  },
  {
    title: "Priority",
    kind: "tight",
    value: ({ holder }) => holder?.priority,
    cell: ({ holder }) => holder && priorityForm(holder),
  },
];

/** @param {Waiting} waiting */
function causeOf({ waiting_for: cause, is_at_its_limit: isAtItsLimit, slots_per_trial: slots }) {
  if (cause) return cause;
  if (isAtItsLimit) return "Its own limits: max_slots, max_concurrent_trials, or results that its searcher waits for";
  return slots > 1 ? `${slots} free slots` : "A free slot";
}

/** @type {import("../widgets/table.js").Column<Waiting>[]} */
const WAITING_COLUMNS = [
  { title: "Experiment", value: ({ name }) => name, cell: (row) => experimentLink(row.experiment_id, row.name) },
  { title: "Trials", kind: "number optional", value: ({ trials }) => trials },
  { title: "Slots each", kind: "number optional", value: (row) => row.slots_per_trial },
  { title: "Waits for", kind: "spaced wrap", value: causeOf },
  { title: "Priority", kind: "tight", value: ({ priority }) => priority, cell: priorityForm },
];

/** @param {Schemas["QueuePage"]} queue @returns {Slot[]} */
function slotsOf({ running, free_slots: free }) {
  const held = running.flatMap((holder) =>
    (holder.slots.length ? holder.slots : [holder.slurm_job ? `job ${holder.slurm_job}` : "none"]).map((slot) => ({
      slot,
      holder,
    })),
  );
  return [...held, ...free.map((slot) => ({ slot }))].sort((a, b) =>
    a.slot.localeCompare(b.slot, "en", { numeric: true }),
  );
}

/** @param {Schemas["QueuePage"]} queue @param {{offset: number, limit: number}} page */
function view(queue, page) {
  const { running, waiting, total_waiting: total } = queue;
  if (!running.length && !total) {
    return h(
      "div.card",
      {},
      empty(
        "Nothing is running or waiting",
        h("p", {}, "Activate a paused experiment, or start one:"),
        command("harness experiment create const.yaml"),
      ),
    );
  }
  const [slots, slotPage] = [slotsOf(queue), paging(64, "slots")];
  const allWaiting = () =>
    everyItem((part) =>
      send("get", "/queue", part).then((each) => ({ items: each.waiting, total: each.total_waiting })),
    );
  return [
    facts(
      [
        ["Running trials", count(running.length)],
        ["Free slots", count(queue.free_slots.length)],
        ["Waiting experiments", count(total)],
      ],
      "stats",
    ),
    card(
      "Slots",
      csvButton("slots", SLOT_COLUMNS, () => slots),
      table("Slots", SLOT_COLUMNS, slots.slice(slotPage.offset, slotPage.offset + slotPage.limit), {
        key: ({ slot, holder }) => `${slot} ${holder?.experiment_id}`,
      }),
      pager(slotPage, slots.length, "slots", "slots"),
    ),
    card(
      "Waiting, in the order of service",
      csvButton("waiting", WAITING_COLUMNS, allWaiting),
      total
        ? table("Waiting", WAITING_COLUMNS, waiting, { key: (row) => row.experiment_id })
        : h("p.muted.padded", {}, "Nobody waits."),
      pager(page, total, "experiments"),
    ),
    h(
      "p.muted",
      {},
      "A smaller priority is more urgent, and the default is 42. A more urgent experiment pauses a less urgent one's trials, which resume exactly.",
    ),
  ];
}

/** @returns {Page} */
export function queueScreen() {
  const page = paging(50);
  const queue = load("/queue", page);
  return {
    title: "Queue",
    view: [heading(null, "Queue"), loaded(queue, (found) => view(found, page))],
    isLive: Boolean(queue.data?.running.length || queue.data?.total_waiting),
  };
}
