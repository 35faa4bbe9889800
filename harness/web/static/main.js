// The frame around every screen, and the choice of screen by the URL.

import { send } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { plural } from "./core/format.js";
import { forgetAll, isLoading, keepingWhatIsUsed } from "./core/loading.js";
import { followAnAction, home, noteDrawing, startPolling } from "./core/polling.js";
import { followTheTheme, isDark, picked, toggleTheme } from "./core/preferences.js";
import { href, route } from "./core/route.js";
import { checkpointsCard } from "./panels/checkpoints.js";
import { apiScreen } from "./screens/api.js";
import { compareScreen } from "./screens/compare.js";
import { experimentScreen } from "./screens/experiment.js";
import { experimentsScreen } from "./screens/experiments.js";
import { queueScreen } from "./screens/queue.js";
import { trialScreen } from "./screens/trial.js";
import { button, iconButton } from "./widgets/controls.js";
import { empty, heading, notice } from "./widgets/display.js";

const app = /** @type {HTMLElement} */ (document.getElementById("app"));

/** @returns {Page} */
function screen() {
  const [section = "", id] = route().path;
  if (section === "" || (section === "experiments" && !id)) return experimentsScreen();
  if (section === "experiments" && /^\d+$/.test(id)) return experimentScreen(Number(id));
  if (section === "trials" && /^\d+$/.test(id)) return trialScreen(Number(id));
  if (section === "compare") return compareScreen();
  if (section === "queue") return queueScreen();
  if (section === "api") return apiScreen();
  if (section === "checkpoints") {
    return {
      title: "Checkpoints",
      view: [heading(null, "Checkpoints"), checkpointsCard({})],
      isLive: Boolean(home.status?.running_trials),
    };
  }
  return {
    title: "Not found",
    view: empty("There is no such page", h("a.button", { href: href("/") }, "All experiments")),
  };
}

function topBar() {
  const [section = "experiments"] = route().path;
  const links = [
    { name: "experiments", label: "Experiments", to: href("/") },
    { name: "compare", label: "Compare", to: href("/compare", { trials: picked().join() }), count: picked().length },
    { name: "queue", label: "Queue", to: href("/queue") },
    { name: "checkpoints", label: "Checkpoints", to: href("/checkpoints") },
    { name: "api", label: "API", to: href("/api") },
  ].map(({ name, label, to, count }) => {
    const isCurrent = name === (section === "trials" ? "experiments" : section);
    return h(
      "a",
      { href: to, "aria-current": isCurrent ? "page" : null },
      label,
      Boolean(count) && h("span.count", {}, count),
    );
  });
  const running = home.error ? 0 : (home.status?.running_trials ?? 0);
  return h(
    "header.top",
    {},
    h("button.button.skip", { onclick: () => document.querySelector("main")?.focus() }, "Skip to the content"),
    h(
      "a.brand",
      { href: href("/"), title: home.status?.home },
      h("img", { src: "static/icon.svg", alt: "" }),
      h("span", {}, "trial-harness"),
    ),
    h("nav", { "aria-label": "Main" }, links),
    running > 0 && h("a.badge.active.optional", { href: href("/queue") }, `${plural(running, "trial")} running`),
    iconButton(isDark() ? "sun" : "moon", `Switch to the ${isDark() ? "light" : "dark"} theme`, toggleTheme),
  );
}

function banner() {
  if (home.error?.status === 401)
    return notice("bad", "The dashboard has been started again, with a new token. Open the URL that it printed.");
  if (home.error) return notice("bad", home.error.message, " What is shown may be out of date. The page keeps trying.");
  if (!home.status?.needs_a_scheduler) return null;
  const start = () => send("post", "/scheduler", {}).then(followAnAction);
  const text = "No scheduler is running, as after a reboot, so experiments that show as running or queued stand still.";
  return notice("waiting", h("div.toolbar", {}, text, button("Resume them", start, { class: "small" })));
}

/** The screen that is shown, without its tab. */
let shownPlace = "";

function draw() {
  const began = performance.now();
  const place = `/${route().path.slice(0, 2).join("/")}`;
  const hasMoved = shownPlace !== "" && place !== shownPlace;
  shownPlace = place;
  if (hasMoved) forgetAll();
  const { title, view, isLive = false } = keepingWhatIsUsed(screen);
  home.isLive = isLive;
  document.title = `${title} · trial-harness`;
  const main = h(
    "main.stack",
    { key: place, tabindex: -1, "aria-busy": isLoading() },
    h("div.banner", { role: "alert" }, banner()),
    view,
  );
  const drawingBefore = home.drawing;
  patch(app, [topBar(), main]);
  noteDrawing(performance.now() - began - (home.drawing - drawingBefore)); // The charts have noted their own time.
  if (hasMoved) {
    scrollTo(0, 0);
    document.querySelector("main")?.focus({ preventScroll: true });
  }
}

/** @param {KeyboardEvent} event */
function focusSearchOnSlash(event) {
  const search = /** @type {HTMLElement | null} */ (document.querySelector("input[type=search]"));
  if (event.key !== "/" || !search || /** @type {Element} */ (event.target).closest("input, textarea, select, dialog"))
    return;
  event.preventDefault();
  search.focus();
}

// The token is in a cookie by now, and does not belong in the history or in a link that is shared.
history.replaceState(null, "", location.pathname + location.hash);
window.addEventListener("redraw", draw);
window.addEventListener("hashchange", draw);
window.addEventListener("keydown", focusSearchOnSlash);
followTheTheme();
startPolling();
