// The pieces that screens are made of.

import { h } from "../core/dom.js";
import { count, figure, moment, NOTHING, percent, shown } from "../core/format.js";
import { refresh } from "../core/loading.js";
import { href, route } from "../core/route.js";
import { button, copyButton } from "./controls.js";

/** @type {Record<string, [label: string, tone: string]>} */
const STATES = {
  RUNNING: ["Running", "active"],
  QUEUED: ["Queued", "idle"],
  STOPPING_PAUSED: ["Pausing", "waiting"],
  STOPPING_CANCELED: ["Canceling", "waiting"],
  STOPPING_KILLED: ["Killing", "waiting"],
  PAUSED: ["Paused", "waiting"],
  COMPLETED: ["Completed", "good"],
  CANCELED: ["Canceled", "idle"],
  ERROR: ["Failed", "bad"],
  DIVERGED: ["Diverged", "bad"],
  DELETING: ["Deleting", "idle"],
  DAMAGED: ["Damaged", "bad"],
};

/** @param {string} state */
export function isBusy(state) {
  return /^(RUNNING|QUEUED|STOPPING)/.test(state);
}

/** @param {string} state */
export function stateBadge(state) {
  const [label, tone] = STATES[state] ?? [state, "idle"];
  return h("span.badge", { key: "state", class: tone }, label);
}

/** @param {{state: string, diverged: boolean, exact: boolean}} trial */
export function trialBadges({ state, diverged, exact }) {
  return [stateBadge(diverged ? "DIVERGED" : state), !exact && h("span.badge.waiting", {}, "Not exact")];
}

/** @param {number} share @param {string} state @param {string} [text] */
export function progressBar(share, state, text = percent(share)) {
  const fill = h("span", { class: STATES[state]?.[1], style: { width: `${Math.min(share, 1) * 100}%` } });
  return h("span.progress", {}, h("span.bar", { "aria-hidden": true }, fill), text);
}

/** @param {{batches: number, total_batches: number | null}} trial @param {string} state */
export function batchesBar({ batches, total_batches: total }, state) {
  return total ? progressBar(batches / total, state, `${count(batches)} of ${count(total)}`) : count(batches);
}

/** @param {unknown} mean @param {number | null} std */
export function result(mean, std = null) {
  return [shown(mean), std !== null && h("span.muted", {}, ` ± ${figure(std, 2)}`)];
}

/** @param {string | null} timestamp */
export function time(timestamp, hasSeconds = false) {
  return timestamp
    ? h("time", { datetime: timestamp, title: new Date(timestamp).toString() }, moment(timestamp, hasSeconds))
    : NOTHING;
}

/** @param {number} id @param {View} label */
export function trialLink(id, label = `Trial ${id}`) {
  return h("a", { href: href(`/trials/${id}`) }, label);
}

/** @param {number} id @param {string | null} name */
export function experimentLink(id, name) {
  return h("a.name", { href: href(`/experiments/${id}`), title: name }, name?.trim() || `Experiment ${id}`);
}

/** @param {Schemas["SourceView"]} source @returns {View} */
export function sourceText({ kind, trial_id: trial, at_batch: batch, checkpoint }) {
  if (kind === "fork")
    return ["fork of ", trial && trialLink(trial, `trial ${trial}`), ` at batch ${count(batch ?? 0)}`];
  return [
    kind === "resume" ? "resumed from " : "warm start from ",
    trial ? trialLink(trial, `trial ${trial}`) : checkpoint,
  ];
}

/** @param {View} title @param {View} tools @param {...View} body */
export function card(title, tools, ...body) {
  const header = h("header", {}, h("h2", {}, title), h("div.tools", {}, tools));
  return h("section.card", { key: typeof title === "string" ? title : undefined }, header, body);
}

/** @param {([label: string, value: View] | false | null | undefined)[]} pairs @param {string} kind */
export function facts(pairs, kind = "facts") {
  const items = pairs.map((pair) => pair && h("div", { key: pair[0] }, h("dt", {}, pair[0]), h("dd", {}, pair[1])));
  return h("dl", { class: kind }, items);
}

/** @param {string} text */
export function command(text) {
  return h("div.command", {}, h("code", {}, text), copyButton(text));
}

/** Show what stands between backticks as code. */
export function withCode(text = "") {
  return text.split("`").map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
}

/** @param {string} title @param {...View} advice */
export function empty(title, ...advice) {
  return h("div.empty", {}, h("h3", {}, title), advice);
}

/** @param {"bad" | "waiting" | "active"} tone @param {...View} body */
export function notice(tone, ...body) {
  return h("div.notice", { class: tone }, body);
}

/**
 * Show an answer, or that it is on its way, or why there is none.
 * @template T @param {Remote<T>} remote @param {(data: T) => View} view @returns {View}
 */
export function loaded({ data, error }, view) {
  if (data !== undefined) return view(data);
  if (!error) return h("div.skeleton", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
  const way =
    error.status === 404 ? h("a.button", { href: href("/") }, "All experiments") : button("Try again", () => refresh());
  return empty(
    error.status === 404 ? "Not found" : "This could not be loaded",
    h("p", { role: "alert" }, withCode(error.message)),
    way,
  );
}

/**
 * Show links to the tabs under that path, and the tab that the URL names. The first is at the path itself.
 * @param {string} path @param {([name: string, label: string, view: () => View] | false)[]} all
 */
export function tabs(path, all) {
  const offered = all.filter((tab) => tab !== false);
  const current = offered.find(([name]) => name === route().path[2]) ?? offered[0];
  const links = offered.map(([name, label], index) =>
    h(
      "a",
      { key: name, href: href(index ? `${path}/${name}` : path), "aria-current": name === current[0] ? "page" : null },
      label,
    ),
  );
  return [h("nav.tabs", { "aria-label": "Sections" }, links), h("div.stack", { key: current[0] }, current[2]())];
}

/** @param {View} crumbs @param {View} title @param {View} badges @param {View} actions */
export function heading(crumbs, title, badges = null, actions = null) {
  return h(
    "header.heading",
    {},
    h(
      "div",
      {},
      crumbs && h("nav.crumbs", { "aria-label": "Path" }, crumbs),
      h("div.title", {}, h("h1", {}, title), badges),
    ),
    h("div.actions", {}, actions),
  );
}
