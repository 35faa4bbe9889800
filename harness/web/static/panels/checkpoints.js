// The checkpoints of a trial, of an experiment, or of the whole home.

import { everyItem, send, urlOf } from "../core/api.js";
import { h } from "../core/dom.js";
import { saveUrl } from "../core/files.js";
import { bytes, count, leaves, NOTHING, shown } from "../core/format.js";
import { load } from "../core/loading.js";
import { iconButton, pager, paging } from "../widgets/controls.js";
import { ask, field, toast } from "../widgets/dialogs.js";
import {
  card,
  command,
  empty,
  experimentLink,
  facts,
  loaded,
  sourceText,
  stateBadge,
  time,
  trialLink,
} from "../widgets/display.js";
import { csvButton, orderIn, table } from "../widgets/table.js";
import { fork } from "./actions.js";

/** @typedef {Schemas["CheckpointRow"]} Checkpoint */
/** @typedef {NonNullable<Schemas["DownloadRequest"]["format"]>} Format */

/** @type {Record<Format, string>} */
const FORMATS = {
  checkpoint: "The whole checkpoint, to resume from (.zip)",
  safetensors: "safetensors, with shards merged (.safetensors)",
  torch: "For torch.load (.pt)",
  huggingface: "For from_pretrained (.zip)",
  determined: "For Determined (.zip)",
};

/** @param {Checkpoint} checkpoint */
function download({ uuid, trial_id: trial, batches, size, path, validation_metrics: metrics }) {
  const options = Object.entries(FORMATS).map(([value, label]) => h("option", { value }, label));
  const measured = leaves(metrics ?? {}).filter(([name]) => name !== "batches" && name !== "epochs");
  ask({
    title: `Checkpoint of trial ${trial} at batch ${count(batches)}`,
    body: [
      facts(
        [
          ["Size", bytes(size)],
          ...measured.map(([name, value]) => /** @type {[string, View]} */ ([name, shown(value)])),
        ],
        "facts plain",
      ),
      command(path),
      field("Format", h("select", { name: "format", autofocus: true }, options)),
      field(
        "Model",
        h("input", { name: "model", placeholder: "models/0" }),
        "Only for from_pretrained, where a trial has several.",
      ),
    ],
    confirm: "Download",
    async submit({ format, model }) {
      const request = { format: /** @type {Format} */ (format), model: model.trim() || null };
      const prepared = await send("post", "/checkpoints/{uuid}/downloads", { uuid }, request);
      saveUrl(urlOf("/downloads/{download_id}", { download_id: prepared.id }), prepared.name);
      toast(`Downloading ${prepared.name}, of ${bytes(prepared.size)}.`);
      for (const note of prepared.notes) toast(note, "note");
      if (prepared.left_out.length && format !== "huggingface")
        toast(`That format has no place for: ${prepared.left_out.join(", ")}.`, "note");
    },
  });
}

/** @param {Checkpoint} checkpoint */
function lineage({ ancestry, started }) {
  const origin =
    ancestry.length > 0 &&
    h(
      "div",
      {},
      ancestry.map((source, index) => [index > 0 && ", itself a ", sourceText(source)]),
    );
  const heirs =
    started.length > 0 &&
    h(
      "div",
      {},
      "start of ",
      started.map((id, index) => [index > 0 && ", ", trialLink(id, `trial ${id}`)]),
    );
  return origin || heirs ? [origin, heirs] : h("span.muted", {}, "from scratch");
}

/** @param {Checkpoint} checkpoint */
function buttons(checkpoint) {
  const { uuid, trial_id: trial, batches, reason, state } = checkpoint;
  const disabled = state !== "COMPLETED";
  return [
    reason !== "script" &&
      iconButton("fork", `Fork from checkpoint ${uuid.slice(0, 8)}`, () => fork(trial, batches), { disabled }),
    iconButton("download", `Download or export checkpoint ${uuid.slice(0, 8)}`, () => download(checkpoint), {
      disabled,
    }),
  ];
}

/** @param {Checkpoint} checkpoint @param {boolean} marksTheBest */
function metricCell({ metric, searcher_metric: value, is_best: isBest }, marksTheBest) {
  if (value === null) return NOTHING;
  return [
    h("span.muted.optional", {}, `${metric} `),
    h("b", {}, shown(value)),
    marksTheBest && isBest && h("span.chip.good", {}, "best"),
  ];
}

/** @param {{experiment?: number, trial?: number}} owner */
export function checkpointsCard(owner) {
  const order = orderIn(/** @type {const} */ (["created", "size", "batches", "metric"]), true);
  const page = paging(25);
  const hiddenIn = (/** @type {unknown} */ given) => (given ? { cell: null } : {});
  /** @type {import("../widgets/table.js").Column<Checkpoint>[]} */
  const columns = [
    {
      title: "Checkpoint",
      kind: "optional",
      value: ({ uuid }) => uuid,
      cell: ({ uuid, state }) =>
        h("span.inline", {}, h("code", { title: uuid }, uuid.slice(0, 8)), state !== "COMPLETED" && stateBadge(state)),
    },
    {
      title: "Experiment",
      kind: "optional",
      value: (row) => row.experiment_id,
      cell: (row) => experimentLink(row.experiment_id, row.experiment_name),
      ...hiddenIn(owner.experiment ?? owner.trial),
    },
    { title: "Trial", value: (row) => row.trial_id, cell: (row) => trialLink(row.trial_id), ...hiddenIn(owner.trial) },
    {
      title: "Batch",
      sort: "batches",
      kind: "number",
      value: ({ batches }) => batches,
      cell: ({ batches }) => count(batches),
    },
    {
      title: "Validation",
      sort: "metric",
      kind: "spaced",
      value: (row) => row.searcher_metric,
      cell: (row) => metricCell(row, Boolean(owner.trial)),
    },
    {
      title: "Size",
      sort: "size",
      kind: "number optional",
      value: ({ size }) => size,
      cell: ({ size }) => bytes(size),
    },
    { title: "Lineage", kind: "spaced wrap optional", cell: lineage },
    {
      title: "Saved",
      sort: "created",
      kind: "optional",
      value: (row) => row.created_at,
      cell: (row) => [time(row.created_at), h("span.muted", {}, ` · ${row.reason}`)],
    },
    { title: "Metrics", value: (row) => row.validation_metrics, cell: null },
    { title: "State", value: ({ state }) => state, cell: null },
    { title: "Path", value: ({ path }) => path, cell: null },
    { title: "Actions", kind: "tight number untitled", cell: buttons },
  ];
  const all = () => everyItem((part) => send("get", "/checkpoints", { ...owner, ...order, ...part }));
  const body = loaded(load("/checkpoints", { ...owner, ...order, ...page }), ({ items, total }) => [
    total
      ? table("Checkpoints", columns, items, { order, key: ({ uuid }) => uuid })
      : empty(
          "No checkpoints",
          h("p", {}, "A trial saves one when it pauses, ends or has a new best, and every few minutes."),
        ),
    pager(page, total, "checkpoints"),
  ]);
  return card("Kept checkpoints", csvButton("checkpoints", columns, all), body);
}
