// Numbers, times and values as people read them.

export const NOTHING = "–";

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en-US");
}

/** @param {number} amount @param {string} noun @param {string} nouns */
export function plural(amount, noun, nouns = `${noun}s`) {
  return `${count(amount)} ${amount === 1 ? noun : nouns}`;
}

/** Round to that many digits, but keep every digit of a whole number. @param {number} value */
export function figure(value, digits = 5) {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return size < 1e4 ? String(value) : count(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e-4 && size < 1e6 ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** Show anything that a trial has reported or was given. @param {unknown} value */
export function shown(value, digits = 5) {
  if (value === null || value === undefined) return NOTHING;
  if (typeof value === "number") return figure(value, digits);
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** Show a value in full, where two that differ must not look alike. @param {unknown} value */
export function exactly(value) {
  return typeof value === "number" ? String(value) : shown(value);
}

/** @param {number | null} share */
export function percent(share) {
  return share === null ? NOTHING : `${Math.floor(share * 100 + 1e-9)}%`;
}

/** @param {number | null} size */
export function bytes(size) {
  if (size === null) return NOTHING;
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = units.findIndex((_, index) => Math.abs(size) < 999.5 * 1000 ** index || index === units.length - 1);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return NOTHING;
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  /** @type {[number, string, number, string]} */
  const [large, largeUnit, small, smallUnit] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86_400 ? [3600, "h", 60, "min"] : [86_400, "d", 3600, "h"];
  const rounded = Math.round(seconds / small) * small;
  const rest = (rounded % large) / small;
  return `${count(Math.floor(rounded / large))} ${largeUnit}${rest ? ` ${rest} ${smallUnit}` : ""}`;
}

/** @type {Intl.DateTimeFormatOptions} */
const CLOCK = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const TO_THE_MINUTE = new Intl.DateTimeFormat(undefined, CLOCK);
const TO_THE_SECOND = new Intl.DateTimeFormat(undefined, { ...CLOCK, second: "2-digit" });
const WITH_THE_YEAR = new Intl.DateTimeFormat(undefined, { ...CLOCK, year: "numeric" });

/** @param {string | null} timestamp */
export function moment(timestamp, hasSeconds = false) {
  if (!timestamp) return NOTHING;
  const date = new Date(timestamp);
  if (date.getFullYear() !== new Date().getFullYear()) return WITH_THE_YEAR.format(date);
  return (hasSeconds ? TO_THE_SECOND : TO_THE_MINUTE).format(date);
}

/** Return nested settings as pairs of a dotted name and a value. @param {object} values @returns {[string, unknown][]} */
export function leaves(values, prefix = "") {
  return Object.entries(values).flatMap(([name, value]) =>
    value?.constructor === Object && Object.keys(value).length
      ? leaves(value, `${prefix}${name}.`)
      : [/** @type {[string, unknown]} */ ([prefix + name, value])],
  );
}
