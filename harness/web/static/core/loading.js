// A screen asks for its data as it draws, gets what has arrived so far, and is drawn again when more does.

import { fetchText, urlOf } from "./api.js";
import { redraw } from "./dom.js";

/**
 * `slot` tells two uses of one path apart. `renewed` says how often it is fetched again while something runs.
 * @typedef {{slot?: string, renewed?: "always" | "seldom" | "never"}} Options
 */

/**
 * @typedef {object} Entry
 * @property {string} url
 * @property {Options["renewed"]} renewed
 * @property {number} asked Counts the requests, so that an answer which was overtaken is ignored.
 * @property {string} [text]
 * @property {unknown} [data]
 * @property {unknown} [earlier] What its slot showed before.
 * @property {import("./api.js").ApiError} [error]
 */

/** Each place on the screen has a slot. @type {Map<string, Entry>} */
const slots = new Map();
/** @type {Set<string>} */
let used = new Set();

/**
 * @template {keyof Paths} P
 * @param {P} path
 * @param {Arguments<P, "get">} args
 * @param {Options} options
 * @returns {Remote<Answer<P, "get">>}
 */
export function load(path, args, options = {}) {
  return /** @type {Remote<Answer<P, "get">>} */ (loadUrl(urlOf(path, args), options));
}

/** @param {string} url @param {Options} options @returns {Remote<unknown>} */
export function loadUrl(url, { slot = "", renewed = "always" }) {
  const name = `${url.split("?")[0]} ${slot}`;
  let entry = slots.get(name);
  if (entry?.url !== url) {
    entry = { url, renewed, asked: 0, earlier: entry?.data ?? entry?.earlier };
    slots.set(name, entry);
    renew(entry).then(redraw);
  }
  entry.renewed = renewed;
  used.add(name);
  const isStale = isWaiting(entry);
  return { data: isStale ? entry.earlier : entry.data, error: entry.error, isStale };
}

/** @param {Entry} entry */
function isWaiting(entry) {
  return entry.text === undefined && !entry.error;
}

/** Fetch it, and return whether that has changed anything. @param {Entry} entry */
async function renew(entry) {
  const asked = ++entry.asked;
  try {
    const text = await fetchText(entry.url);
    if (asked !== entry.asked || (text === entry.text && !entry.error)) return false;
    Object.assign(entry, { text, data: JSON.parse(text), error: undefined });
  } catch (caught) {
    if (asked !== entry.asked) return false;
    entry.error = /** @type {import("./api.js").ApiError} */ (caught);
    // What was shown stays while the server is away, but not once it is known to be gone.
    if (entry.error.status === 404) Object.assign(entry, { text: undefined, data: undefined });
  }
  return true;
}

/** Run a function that draws, and then forget whatever it did not ask for. @template T @param {() => T} draw */
export function keepingWhatIsUsed(draw) {
  used = new Set();
  const result = draw();
  for (const name of slots.keys()) if (!used.has(name)) slots.delete(name);
  return result;
}

/** Forget a screen's data, so that none of it stands in for the next screen's. */
export function forgetAll() {
  slots.clear();
}

export function isLoading() {
  return [...slots.values()].some(isWaiting);
}

export function hasLostContact() {
  return [...slots.values()].some(({ error }) => error && (error.status === 0 || error.status >= 500));
}

/** Fetch what the screen shows again, and draw it if it has changed. */
export async function refresh(leavesOutTheSeldom = false) {
  window.dispatchEvent(new Event("refresh"));

  const due = [...slots.values()].filter(
    ({ renewed, error }) => renewed === "always" || (renewed === "seldom" && !leavesOutTheSeldom) || error,
  );
  if ((await Promise.all(due.map(renew))).includes(true)) redraw();
}
