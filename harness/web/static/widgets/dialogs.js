// Dialogs that ask before an action, and toasts that tell of it afterwards.

import { ApiError } from "../core/api.js";
import { h, patch } from "../core/dom.js";

const SECONDS_SHOWN = 5;

/** @param {string} text @param {"done" | "note" | "error"} kind Only the first goes away by itself. */
export function toast(text, kind = "done") {
  const element = Object.assign(document.createElement("div"), { className: `toast ${kind}` });
  const dismiss = () => element.remove();
  patch(element, [h("p", {}, text), h("button.button.quiet.small", { onclick: dismiss }, "Dismiss")]);
  document.getElementById("toasts")?.append(element);
  if (kind === "done") setTimeout(dismiss, SECONDS_SHOWN * 1000);
}

/** Run an action, and show why the server has refused it. @param {() => unknown} action */
export async function reportingErrors(action) {
  try {
    await action();
  } catch (error) {
    toast(/** @type {Error} */ (error).message, "error");
    if (!(error instanceof ApiError)) throw error;
  }
}

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {View} body
 * @property {string} confirm The button's label.
 * @property {boolean} [isDestructive] Then the button that declines has the focus.
 * @property {boolean} [isWide]
 * @property {(fields: Record<string, string>) => Promise<unknown>} submit
 */

/** Show a form until it is declined or its action succeeds. A refusal keeps what was typed. @param {Question} question */
export function ask({ title, body, confirm, isDestructive, isWide, submit }) {
  const dialog = Object.assign(document.createElement("dialog"), { ariaLabel: title, className: isWide ? "wide" : "" });
  let isBusy = false;

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const fields = Object.fromEntries(new FormData(/** @type {HTMLFormElement} */ (event.target)));
    isBusy = true;
    draw();
    try {
      await submit(/** @type {Record<string, string>} */ (fields));
      dialog.close();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      isBusy = false;
      if (dialog.open) draw(error.message);
      else toast(error.message, "error");
      selectTheLineNamedIn(error.message, dialog);
    }
  }

  /** @param {string} [refusal] */
  function draw(refusal) {
    const decline = { type: "button", autofocus: isDestructive, onclick: () => dialog.close() };
    const buttons = [
      h("button.button", decline, isBusy ? "Hide" : "Go back"),
      h(
        "button.button",
        { class: isDestructive ? "destructive" : "primary", "aria-busy": isBusy },
        isBusy ? "Working…" : confirm,
      ),
    ];
    const message = refusal && h("pre.notice.bad", { role: "alert" }, refusal);
    patch(
      dialog,
      h("form", { onsubmit }, h("h2", {}, title), h("div.fields", {}, body), message, h("footer", {}, buttons)),
    );
  }

  draw();
  const close = () => dialog.close();
  window.addEventListener("hashchange", close);
  dialog.addEventListener("close", () => {
    window.removeEventListener("hashchange", close);
    dialog.remove();
  });
  // One slip onto Escape must not cost an edited config. A browser lets the second through.
  dialog.addEventListener("input", () => dialog.addEventListener("cancel", keepOpen));
  document.body.append(dialog);
  dialog.showModal();
}

/** An editor has no line numbers, so select the line that a refusal is about. @param {string} refusal @param {Element} dialog */
function selectTheLineNamedIn(refusal, dialog) {
  const editor = /** @type {HTMLTextAreaElement | null} */ (dialog.querySelector("textarea[name=config]"));
  const lines = editor?.value.split("\n").slice(0, Number(refusal.match(/^config:(\d+)/)?.[1] ?? 0));
  if (!editor || !lines?.length) return;
  const end = lines.join("\n").length;
  editor.setSelectionRange(end - lines[lines.length - 1].length, end);
  editor.focus();
}

/** @param {Event} event */
function keepOpen(event) {
  event.preventDefault();
}

/** @param {string} label @param {Tag} input @param {View} [hint] */
export function field(label, input, hint) {
  return h("div.field", {}, h("label", {}, h("span", {}, label), input), hint && h("small.muted", {}, hint));
}
