// Buttons and inputs. Most keep their value in the URL.

import { h, inputOf } from "../core/dom.js";
import { count } from "../core/format.js";
import { picked, setPicked } from "../core/preferences.js";
import { href, numberParam, param, setParams } from "../core/route.js";
import { reportingErrors, toast } from "./dialogs.js";
import { icon } from "./icons.js";

const TYPING_PAUSE = 200;

/**
 * A button whose action may take a while and may fail. It cannot be pressed twice meanwhile.
 * @param {View} label @param {(button: HTMLElement) => unknown} action @param {Props} props
 */
export function button(label, action, props = {}) {
  /** @param {Event} event */
  async function onclick(event) {
    const element = /** @type {HTMLElement} */ (event.currentTarget);
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    await reportingErrors(() => action(element));
    element.ariaBusy = null;
  }
  return h("button.button", { type: "button", onclick, ...props }, label);
}

/** @param {Parameters<typeof icon>[0]} name @param {string} label @param {() => unknown} action @param {Props} props */
export function iconButton(name, label, action, props = {}) {
  return button(icon(name), action, { class: "quiet square", "aria-label": label, title: label, ...props });
}

/** @param {"CSV" | "PNG"} format @param {string} what @param {(button: HTMLElement) => unknown} save */
export function exportButton(format, what, save) {
  const label = `Save ${what} as ${format}`;
  return button(format, save, { class: "quiet small", key: format, "aria-label": label, title: label });
}

/** @param {string} text */
export function copyButton(text) {
  /** @param {HTMLElement} element */
  async function copy(element) {
    // The clipboard is closed to a page on plain HTTP, unless that is on localhost.
    if (!navigator.clipboard) return getSelection()?.selectAllChildren(element.previousElementSibling ?? element);
    await navigator.clipboard.writeText(text);
    toast("Copied.");
  }
  return button("Copy", copy, { class: "quiet small" });
}

/** @param {string} name Of the URL's parameter. @param {string} label @param {string} [pageName] */
export function searchBox(name, label, pageName = "page") {
  /** @param {Event} event */
  function oninput(event) {
    const input = inputOf(event);
    const typed = input.value;
    const isStillThat = () => input.isConnected && input.value === typed;
    setTimeout(() => isStillThat() && setParams({ [name]: typed, [pageName]: null }), TYPING_PAUSE);
  }
  const props = { type: "search", placeholder: label, "aria-label": label, maxlength: 1000, spellcheck: "false" };
  return h("input.search", { ...props, value: param(name), oninput });
}

/**
 * @param {string} label @param {[value: string, text: string][]} options @param {string} value
 * @param {(value: string) => void} choose
 */
export function select(label, options, value, choose) {
  const onchange = (/** @type {Event} */ event) => choose(inputOf(event).value);
  const items = options.map(([each, text]) => h("option", { key: each, value: each }, text));
  return h(
    "select",
    { key: `${label} ${options.some(([each]) => each === value)}`, "aria-label": label, value, onchange },
    items,
  );
}

/**
 * @param {string} label @param {[value: string, text: string][]} options @param {string} value
 * @param {(value: string) => void} choose
 */
export function segmented(label, options, value, choose) {
  const buttons = options.map(([each, text]) =>
    h("button", { type: "button", "aria-pressed": each === value, onclick: () => choose(each) }, text),
  );
  return h("div.segmented", { role: "group", "aria-label": label }, buttons);
}

/** @param {string} label @param {boolean} checked @param {(checked: boolean) => void} set */
export function checkbox(label, checked, set) {
  const onchange = (/** @type {Event} */ event) => set(inputOf(event).checked);
  return h("label.check", { key: label }, h("input", { type: "checkbox", checked, onchange }), label);
}

/** A box that adds trials to the comparison. @param {number[]} trialIds @param {string} what */
export function pickBox(trialIds, what) {
  const checked = trialIds.every((id) => picked().includes(id));
  const onchange = () =>
    setPicked(checked ? picked().filter((id) => !trialIds.includes(id)) : [...picked(), ...trialIds]);
  return h("input", {
    type: "checkbox",
    checked,
    onchange,
    "aria-label": `Compare ${what}`,
    title: "Pick for comparing",
  });
}

export function compareLink() {
  const trials = picked();
  if (!trials.length) return null;
  return [
    h("a.button.primary.small", { href: href("/compare", { trials: trials.join() }) }, `Compare ${trials.length}`),
    button("Clear", () => setPicked([]), { class: "quiet small" }),
  ];
}

/** Return the page that the URL names. @param {number} limit */
export function paging(limit, name = "page") {
  return { offset: (Math.max(Math.floor(numberParam(name, 1)), 1) - 1) * limit, limit };
}

/** @param {{offset: number, limit: number}} page @param {number} total @param {string} what */
export function pager({ offset, limit }, total, what, name = "page") {
  if (total <= limit && !offset) return null;
  const number = offset / limit + 1;
  const last = Math.max(Math.ceil(total / limit), 1);
  const go = (/** @type {number} */ to) => setParams({ [name]: to > 1 ? to : null });
  const range = offset < total ? `${count(offset + 1)}–${count(Math.min(offset + limit, total))}` : "Past the last";
  return h(
    "nav.pager",
    { "aria-label": `Pages of ${what}` },
    h("span.muted", {}, `${range} of ${count(total)} ${what}`),
    iconButton("previous", `Previous ${what}`, () => go(Math.min(number - 1, last)), { disabled: number === 1 }),
    iconButton("next", `Next ${what}`, () => go(number + 1), { disabled: number >= last }),
  );
}
