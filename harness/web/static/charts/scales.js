// From values to pixels, and the ticks along the way.

import { bytes, duration, figure } from "../core/format.js";

/** @typedef {"linear" | "log" | "categorical"} ScaleKind */
/** @typedef {"number" | "seconds" | "bytes" | "share"} Unit */
/** @typedef {{value: number, label: string}} Tick */

const ROUND_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];

/** @param {number} value @param {Unit} [unit] */
export function inUnit(value, unit, digits = 5) {
  if (unit === "seconds") return duration(value);
  if (unit === "share") return `${figure(value * 100, 3)}%`;
  return unit === "bytes" ? bytes(value) : figure(value, digits);
}

/** Return the least and the greatest that the scale can show. @param {Iterable<number>} values @returns {[number, number]} */
export function extentOf(values, isLog = false) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value) || (isLog && value <= 0)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  if (low > high) return isLog ? [1, 10] : [0, 1];
  if (high - low > Math.abs(high) * 1e-12) return [low, high];
  const margin = Math.abs(low) / 10 || 1;
  return [low - margin, high + margin];
}

/** Widen a domain a little, so that no point lies on the edge. @param {[number, number]} domain @returns {[number, number]} */
export function padded([low, high], isLog = false) {
  const share = 0.04;
  if (isLog) return [low * (low / high) ** share, high / (low / high) ** share];
  const margin = high * share - low * share;
  return [Math.max(low - margin, -Number.MAX_VALUE), Math.min(high + margin, Number.MAX_VALUE)];
}

/** @param {number} rough Return the next step of 1, 2 or 5 times a power of ten. */
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * ([1, 2, 5].find((multiple) => multiple * power >= rough) ?? 10);
}

/** @param {number} value A tick's label is short, but it tells the tick from its neighbours. */
function compact(value) {
  const suffix = /** @type {const} */ ([
    [1e9, "B"],
    [1e6, "M"],
    [1e3, "k"],
  ]).find(([size]) => Math.abs(value) >= size);
  if (!suffix || Math.abs(value) >= 1e12) return Math.abs(value) < 1e12 ? figure(value, 12) : value.toExponential();
  return value % (suffix[0] / 100) === 0 ? `${value / suffix[0]}${suffix[1]}` : figure(value, 12);
}

export class Scale {
  /**
   * @param {[number, number]} domain @param {[number, number]} pixels
   * @param {{kind?: ScaleKind, unit?: Unit, labels?: string[], isWhole?: boolean}} options
   */
  constructor(domain, pixels, { kind = "linear", unit, labels = [], isWhole = false } = {}) {
    this.domain = kind === "categorical" ? [-0.5, labels.length - 0.5] : domain;
    this.pixels = pixels;
    this.kind = kind;
    this.unit = unit;
    this.labels = labels;
    this.isWhole = isWhole;
    this.from = this.#flat(this.domain[0]);
    this.to = this.#flat(this.domain[1]);
  }

  /** Halves keep the difference of two huge values finite. @param {number} value */
  #flat(value) {
    return this.kind === "log" ? Math.log10(value) : value / 2;
  }

  /** Return a value's pixel, which is not finite if the scale cannot show the value. @param {number} value */
  at(value) {
    return (
      this.pixels[0] + ((this.#flat(value) - this.from) / (this.to - this.from)) * (this.pixels[1] - this.pixels[0])
    );
  }

  /** @param {number} pixel */
  valueAt(pixel) {
    const flat = this.from + ((pixel - this.pixels[0]) / (this.pixels[1] - this.pixels[0])) * (this.to - this.from);
    return this.kind === "log" ? 10 ** flat : flat * 2;
  }

  /** @param {number} room The pixels that a tick needs. @returns {Tick[]} */
  ticks(room) {
    const most = Math.max(Math.abs(this.pixels[1] - this.pixels[0]) / room, 2);
    if (this.kind === "categorical") {
      const every = Math.ceil(this.labels.length / (most * 2));
      return this.labels.map((label, value) => ({ value, label })).filter(({ value }) => value % every === 0);
    }
    const powers = this.kind === "log" ? this.#logTicks(most) : [];
    const values = (powers.length >= 2 ? powers : this.#evenTicks(most)).map((value) => Number(value.toPrecision(14)));
    const isPlain = !this.unit || this.unit === "number";
    const labels = values.map((value) => (isPlain ? compact(value) : inUnit(value, this.unit)));
    const areDistinct = new Set(labels).size === labels.length;
    const suffix = { seconds: " s", bytes: " B", number: "", share: "" }[this.unit ?? "number"];
    return values.map((value, index) => ({ value, label: areDistinct ? labels[index] : compact(value) + suffix }));
  }

  /** @param {number} most */
  #evenTicks(most) {
    const [low, high] = this.domain;
    const rough = Math.max(high / most - low / most, this.isWhole ? 1 : 0);
    let step = roundStep(rough);
    if (this.unit === "seconds" && rough > 1) {
      step = ROUND_SECONDS.find((seconds) => seconds >= rough) ?? roundStep(rough / 86_400) * 86_400;
    }
    const first = Math.ceil(low / step - 1e-9);
    const length = Math.floor(high / step + 1e-9) - first + 1;
    return length > 0 && length < 200 ? Array.from({ length }, (_, index) => (first + index) * step) : [];
  }

  /** @param {number} most */
  #logTicks(most) {
    const decades = this.to - this.from;
    const multiples = decades * 3 <= most + 1 ? [1, 2, 5] : decades * 2 <= most + 1 ? [1, 3] : [1];
    const values = [];
    for (let power = Math.floor(this.from); power <= this.to; power++) {
      if (power % Math.ceil(decades / (most + 1)) === 0) values.push(...multiples.map((each) => each * 10 ** power));
    }
    return values.filter((value) => value >= this.domain[0] && value <= this.domain[1]);
  }
}
