// Keeps the page current at little cost to the machine that trains. A hidden tab asks for nothing.

import { send, spent } from "./api.js";
import { redraw } from "./dom.js";
import { hasLostContact, refresh } from "./loading.js";

const SHORTEST_WAIT = 2000;
const LONGEST_WAIT = 30_000;
const WAIT_AFTER_AN_ACTION = 700;
const POLLS_AFTER_AN_ACTION = 8;
const SHARE_OF_THE_MACHINE = 0.005;
// The browser and the server's framework spend about this many milliseconds where the page cannot time them.
const COST_OF_A_REQUEST = 6;
const COST_OF_A_FRAME = 20;

/** @type {{status?: Schemas["HomeStatus"], error?: import("./api.js").ApiError, isLive: boolean, drawing: number}} */
export const home = { isLive: false, drawing: 0 };

let timer = 0;
let quickPolls = 0;

/** Note that drawing has taken that long. @param {number} milliseconds */
export function noteDrawing(milliseconds) {
  home.drawing += milliseconds;
}

/** Return how long to wait after a poll that has cost that many milliseconds. @param {number} cost @param {number} cores */
export function waitAfter(cost, cores) {
  return Math.min(Math.max(cost / (SHARE_OF_THE_MACHINE * cores), SHORTEST_WAIT), LONGEST_WAIT);
}

function costSoFar() {
  return spent.milliseconds + spent.requests * COST_OF_A_REQUEST + home.drawing;
}

/** @param {boolean} always Whether to refresh a screen that shows nothing that runs. */
async function poll(always) {
  clearTimeout(timer);
  if (document.hidden) return;
  const { status: before, error: earlierError, drawing } = home;
  const began = costSoFar();
  try {
    home.status = await send("get", "/status", {});
    home.error = undefined;
    const hasChanged = before && before.version !== home.status.version;
    if (always || hasChanged || (before && home.isLive) || earlierError || hasLostContact()) await refresh();
  } catch (error) {
    home.error = /** @type {import("./api.js").ApiError} */ (error);
  }
  if (JSON.stringify(before) !== JSON.stringify(home.status) || earlierError?.message !== home.error?.message) redraw();
  await new Promise((resolve) => setTimeout(resolve, 100)); // The frame is drawn meanwhile.
  const cost = before ? costSoFar() - began + (home.drawing > drawing ? COST_OF_A_FRAME : 0) : 0;
  clearTimeout(timer);
  timer = setTimeout(poll, quickPolls-- > 0 ? WAIT_AFTER_AN_ACTION : waitAfter(cost, home.status?.cores ?? 1), false);
}

/** Show what an action has done, and follow it closely for a few seconds. */
export function followAnAction() {
  quickPolls = POLLS_AFTER_AN_ACTION;
  return poll(true);
}

export function startPolling() {
  document.addEventListener("visibilitychange", () => poll(true));
  poll(false);
}
