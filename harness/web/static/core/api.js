// Requests to the API. Their arguments and answers are checked against its OpenAPI document.

import { withValues } from "./route.js";

export class ApiError extends Error {
  /** @param {string} message @param {number} status It is 0 if the server did not answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @template {keyof Paths} P @param {P} path @param {Arguments<P, "get">} args */
export function urlOf(path, args) {
  return filledIn(path, args);
}

/** @param {string} path @param {unknown} args */
function filledIn(path, args) {
  const rest = { .../** @type {import("./route.js").Params} */ (args) };
  const filled = path.replace(/\{(\w+)\}/g, (_, name) => {
    const value = encodeURIComponent(String(rest[name]));
    delete rest[name];
    return value;
  });
  return `api/v1${filled}${withValues(rest)}`;
}

/** The server's CPU time for all answers so far, in milliseconds, and how many there were. */
export const spent = { milliseconds: 0, requests: 0 };

/** Return the answer's text, or throw an ApiError. @param {string} url @param {RequestInit} [options] */
export async function fetchText(url, options) {
  let response;
  let text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    throw new ApiError("The dashboard's server does not answer. Check that harness ui is running, and any tunnel.", 0);
  }
  spent.requests += 1;
  spent.milliseconds += Number(response.headers.get("Server-Timing")?.match(/cpu;dur=([\d.]+)/)?.[1] ?? 0);
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new ApiError(`Something other than the dashboard has answered, with status ${response.status}.`, 0);
  }
  if (!response.ok) throw new ApiError(JSON.parse(text).detail, response.status);
  return text;
}

/**
 * @template {keyof Paths} P
 * @template {Method} M
 * @param {M} method
 * @param {P} path
 * @param {Arguments<P, M>} args
 * @param {RequestBody<P, M>} [body]
 * @returns {Promise<Answer<P, M>>}
 */
export async function send(method, path, args, body) {
  const content = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return JSON.parse(await fetchText(filledIn(path, args), { method: method.toUpperCase(), ...content }));
}

/**
 * Return all of a list that comes in pages.
 * @template T
 * @param {(page: {offset: number, limit: number}) => Promise<{items: T[], total: number}>} fetchPage
 */
export async function everyItem(fetchPage) {
  /** @type {T[]} */
  const items = [];
  for (;;) {
    const page = await fetchPage({ offset: items.length, limit: 1000 });
    items.push(...page.items);
    if (!page.items.length || items.length >= page.total) return items;
  }
}
