// All that a view shows is in the URL's fragment, so it can be reloaded and shared under any proxy's prefix.

import { redraw } from "./dom.js";

/** @typedef {Record<string, string | number | boolean | null | undefined | (string | number)[]>} Params */

export function route() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { path: path.split("/").filter(Boolean), params: new URLSearchParams(query.join("?")) };
}

/** @param {string} name */
export function param(name) {
  return route().params.get(name) ?? "";
}

/** @param {string} name @param {number} fallback */
export function numberParam(name, fallback) {
  return param(name) && Number.isFinite(Number(param(name))) ? Number(param(name)) : fallback;
}

/** @template {string} T @param {string} name @param {readonly T[]} choices The first is the default. */
export function choiceParam(name, choices) {
  return choices.find((choice) => choice === param(name)) ?? choices[0];
}

/** @param {Params} values A list repeats its name, and an empty value removes it. @param {URLSearchParams} query */
export function withValues(values, query = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    if (Array.isArray(value)) for (const each of value) query.append(name, String(each));
    else if (value !== undefined && value !== null && value !== "") query.append(name, String(value));
  }
  return query.size ? `?${query.toString().replaceAll("%2C", ",").replaceAll("%3A", ":")}` : "";
}

/** @param {string} path @param {Params} params */
export function href(path, params = {}) {
  return `#${path}${withValues(params)}`;
}

/** Return the address of this view with some of its parameters changed. @param {Params} changes */
export function hrefWith(changes) {
  const { path, params } = route();
  return `#/${path.join("/")}${withValues(changes, params)}`;
}

/** Change the view without a step in the history, which a slider or a search box would flood. @param {Params} changes */
export function setParams(changes) {
  history.replaceState(null, "", hrefWith(changes));
  redraw();
}
