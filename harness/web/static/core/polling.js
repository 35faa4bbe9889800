// Keeps the page current at little cost to the machine that trains. A hidden tab asks for nothing.

import { send, spent } from "./api.js";
import { redraw } from "./dom.js";
import { hasLostContact, refresh } from "./loading.js";

// Times are in milliseconds.
const SHORTEST_WAIT = 2000;
const LONGEST_WAIT = 30_000;
const SHARE_OF_THE_MACHINE = 0.006;
// Someone who has just used the pointer or a key is watching, and gets this many times that share for a while.
const BOOST = 5;
const BOOST_LASTS = 30_000;
const WAIT_AFTER_AN_ACTION = 700;
const POLLS_AFTER_AN_ACTION = 8;
const POLLS_IN_A_FULL_ROUND = 4;
// The browser and the server's framework spend about this much where the page cannot time them.
const COST_OF_A_REQUEST = 15;
const COST_OF_A_FRAME = 30;

/** @type {{status?: Schemas["HomeStatus"], error?: import("./api.js").ApiError, isLive: boolean, drawing: number}} */
export const home = { isLive: false, drawing: 0 };

let timer = 0;
let polls = 0;
let holds = 0;
let quickPolls = 0;
let lastInput = -Infinity;
let lastPoll = { endedAt: 0, cost: 0 };

/** Note that drawing has taken that long. @param {number} milliseconds */
export function noteDrawing(milliseconds) {
  home.drawing += milliseconds;
}

/** @param {number} cost Of the last poll. @param {number} cores @param {boolean} isWatched */
export function waitAfter(cost, cores, isWatched) {
  const share = SHARE_OF_THE_MACHINE * cores * (isWatched ? BOOST : 1);
  return Math.min(Math.max(cost / share, SHORTEST_WAIT), LONGEST_WAIT);
}

function isWatched() {
  return performance.now() - lastInput < BOOST_LASTS;
}

function schedule() {
  const wait = quickPolls > 0 ? WAIT_AFTER_AN_ACTION : waitAfter(lastPoll.cost, home.status?.cores ?? 1, isWatched());
  clearTimeout(timer);
  timer = setTimeout(poll, lastPoll.endedAt + wait - performance.now(), false);
}

function costSoFar() {
  return spent.milliseconds + spent.requests * COST_OF_A_REQUEST + home.drawing;
}

/** @param {boolean} always Whether to fetch everything, even if nothing is known to have changed. */
async function catchUp(always) {
  const { status: before, error: earlierError, isLive: wasLive } = home;
  try {
    home.status = await send("get", "/status", {});
    home.error = undefined;
    const hasChanged = before && before.version !== home.status.version;
    if (always || hasChanged || earlierError || hasLostContact()) await refresh();
    else if (wasLive) {
      await refresh(++polls % POLLS_IN_A_FULL_ROUND !== 0);
      if (!home.isLive) await refresh(); // It has just ended, and no later poll would fetch the rest.
    }
  } catch (error) {
    home.error = /** @type {import("./api.js").ApiError} */ (error);
  }
  if (JSON.stringify(before) !== JSON.stringify(home.status) || earlierError?.message !== home.error?.message) redraw();
}

/** @param {boolean} always */
async function poll(always) {
  clearTimeout(timer);
  timer = 0;
  if (document.hidden) return;
  const [isFirst, drawing, began] = [!home.status, home.drawing, costSoFar()];
  // A row must not be taken away from under someone who is typing into it.
  if (!holds && (always || !document.querySelector("[data-is-edited]:focus"))) await catchUp(always);
  const cost = costSoFar() - began + (home.drawing > drawing ? COST_OF_A_FRAME : 0);
  lastPoll = { endedAt: performance.now(), cost: isFirst ? 0 : cost };
  quickPolls -= 1;
  schedule();
}

/** Show what an action has done, and follow it closely for a few seconds. */
export function followAnAction() {
  quickPolls = POLLS_AFTER_AN_ACTION;
  return poll(true);
}

/** Fetch nothing while an action takes away what the screen shows. @template T @param {() => Promise<T>} action */
export async function withoutPolling(action) {
  holds += 1;
  try {
    return await action();
  } finally {
    holds -= 1;
  }
}

function noteInput() {
  const wasWatched = isWatched();
  lastInput = performance.now();
  if (timer && !wasWatched) schedule();
}

export function startPolling() {
  document.addEventListener("visibilitychange", () => poll(true));
  for (const input of ["pointermove", "pointerdown", "keydown", "wheel"]) {
    window.addEventListener(input, noteInput, { passive: true });
  }
  poll(false);
}
