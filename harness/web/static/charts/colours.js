// Colours come from the theme's variables, so that a canvas matches the page.

const SERIES = 10;

/** @param {string} name */
export function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** @param {number} slot */
export function seriesName(slot) {
  return `series-${slot % SERIES}`;
}

/** Lines past the palette's end repeat its colours with dashes. @param {number} slot */
export function dashesOf(slot) {
  return [[], [6, 3], [2, 3]][Math.floor(slot / SERIES) % 3];
}

/** @type {Map<number, number>} */
let slots = new Map();

/** Give each id a colour. One that stays on the screen keeps its own, however the ranks change. @param {number[]} ids */
export function assignSlots(ids) {
  slots = new Map([...slots].filter(([id]) => ids.includes(id)));
  for (const id of ids.filter((each) => !slots.has(each))) {
    const taken = new Set(slots.values());
    slots.set(id, [...Array(slots.size + 1).keys()].find((slot) => !taken.has(slot)) ?? 0);
  }
  return slots;
}

/** Return a function from a share of the ranks, where 0 is the best, to a colour. */
export function rankColours() {
  const stops = ["rank-best", "rank-middle", "rank-worst"].map((name) =>
    [1, 3, 5].map((at) => Number.parseInt(themeColour(name).slice(at, at + 2), 16)),
  );
  return (/** @type {number} */ share) => {
    const half = share < 0.5 ? 0 : 1;
    const mixed = stops[half].map((value, index) => value + (stops[half + 1][index] - value) * (share * 2 - half));
    return `rgb(${mixed.map(Math.round).join(" ")})`;
  };
}
