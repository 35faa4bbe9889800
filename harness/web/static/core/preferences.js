// What this browser tab remembers apart from the URL: the theme, and the trials that are picked for a comparison.

import { redraw } from "./dom.js";

export const MOST_COMPARED = 50;

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function isDark() {
  return (localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light")) === "dark";
}

function applyTheme() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  window.dispatchEvent(new Event("theme"));
  redraw();
}

/** Choosing what the system prefers goes back to following the system. */
export function toggleTheme() {
  if (isDark() === prefersDark.matches) localStorage.setItem("theme", isDark() ? "light" : "dark");
  else localStorage.removeItem("theme");
  applyTheme();
}

export function followTheTheme() {
  prefersDark.addEventListener("change", applyTheme);
  applyTheme();
}

/** @returns {number[]} */
export function picked() {
  return JSON.parse(sessionStorage.getItem("picked") ?? "[]");
}

/** @param {number[]} trialIds */
export function setPicked(trialIds) {
  sessionStorage.setItem("picked", JSON.stringify([...new Set(trialIds)].slice(0, MOST_COMPARED)));
  redraw();
}
