// What every chart has: a canvas that follows its size and the theme, a tooltip, axes, and a picture of itself.

import { patch } from "../core/dom.js";
import { noteDrawing } from "../core/polling.js";
import { dashesOf, seriesName, themeColour } from "./colours.js";
import { padded, Scale } from "./scales.js";

/** @typedef {CanvasRenderingContext2D} Pen */
/** @typedef {{domain: [number, number], title?: string} & ConstructorParameters<typeof Scale>[2]} AxisSpec */

const PICTURE_SCALE = 2;

/** @param {Pen} pen @param {number} size */
export function setFont(pen, size, weight = 400) {
  pen.font = `${weight} ${size}px ${themeColour("font")}`;
}

/** Shorten a text to that many pixels. Its end is kept, since that is where names differ. @param {Pen} pen @param {string} text @param {number} width */
export function fitted(pen, text, width) {
  let shown = text;
  for (let kept = Math.min(text.length, 120); kept > 2 && pen.measureText(shown).width > width; kept--) {
    shown = `${text.slice(0, kept >> 2)}…${text.slice((kept >> 2) - kept)}`;
  }
  return shown;
}

/** @param {Pen} pen @param {number} x @param {number} y @param {number} radius */
export function dot(pen, x, y, radius) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
}

/** @template Spec */
export class CanvasChart extends HTMLElement {
  canvas = document.createElement("canvas");
  tooltip = Object.assign(document.createElement("div"), { className: "tooltip", hidden: true });
  /** @type {Spec | undefined} */
  current;
  #drawn = "";
  #observer = new ResizeObserver(() => this.#paint());
  #repaint = () => this.#paint();

  /** @param {Spec} spec */
  set spec(spec) {
    this.current = spec;
    const text = JSON.stringify(spec);
    if (text !== this.#drawn) {
      this.#drawn = text;
      this.#paint();
    }
  }

  connectedCallback() {
    this.append(this.canvas, this.tooltip);
    this.#observer.observe(this);
    window.addEventListener("theme", this.#repaint);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
    window.removeEventListener("theme", this.#repaint);
  }

  /** @abstract @param {Pen} _pen @param {Spec} _spec @param {number} _width @param {number} _height */
  draw(_pen, _spec, _width, _height) {}

  /** Return what a picture has to explain, since it has no legend beside it. @returns {{label: string, slot: number}[]} */
  legend() {
    return [];
  }

  #paint() {
    const began = performance.now();
    const pen = this.isConnected && this.clientWidth ? this.canvas.getContext("2d") : null;
    if (!pen || !this.current) return;
    const { clientWidth: width, clientHeight: height } = this;
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.draw(pen, this.current, width, height);
    this.dataset.drawn = "";
    noteDrawing(performance.now() - began);
  }

  /** Draw the grid and both axes, and return their scales. @param {Pen} pen @param {AxisSpec} across @param {AxisSpec} up */
  drawAxes(pen, across, up, top = 10, margin = 0) {
    const [right, bottom] = [this.clientWidth - 14, this.clientHeight - 38];
    const y = new Scale(padded(up.domain, up.kind === "log"), [bottom, top], up);
    setFont(pen, 11);
    const upTicks = y.ticks(36);
    const left = Math.max(36, ...upTicks.map(({ label }) => Math.ceil(pen.measureText(label).width) + 10));
    const x = new Scale(across.domain, [left + margin, right - margin], across);
    Object.assign(pen, { fillStyle: themeColour("muted"), strokeStyle: themeColour("grid"), textBaseline: "middle" });
    pen.textAlign = "right";
    pen.beginPath();
    for (const { value, label } of upTicks) {
      pen.moveTo(left, Math.round(y.at(value)) + 0.5);
      pen.lineTo(right, Math.round(y.at(value)) + 0.5);
      pen.fillText(label, left - 7, y.at(value));
    }
    pen.stroke();
    pen.textAlign = "center";
    pen.strokeStyle = themeColour("border-strong");
    pen.beginPath();
    pen.moveTo(left, bottom + 0.5);
    pen.lineTo(right, bottom + 0.5);
    const acrossTicks = x.ticks(60);
    for (const { value, label } of acrossTicks) {
      const text = fitted(pen, label, (right - left) / acrossTicks.length - 4);
      pen.moveTo(Math.round(x.at(value)) + 0.5, bottom);
      pen.lineTo(Math.round(x.at(value)) + 0.5, bottom + 4);
      pen.fillText(text, Math.min(x.at(value), this.clientWidth - pen.measureText(text).width / 2), bottom + 13);
    }
    pen.stroke();
    pen.fillText(fitted(pen, across.title ?? "", right - left), (left + right) / 2, bottom + 30);
    return { x, y, left, right, top, bottom };
  }

  /** @param {MouseEvent} event */
  pointOf(event) {
    const box = this.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  /** Show the tooltip beside that point, and within the window. @param {View} view @param {number} x @param {number} y */
  showTooltip(view, x, y) {
    patch(this.tooltip, view);
    this.tooltip.hidden = false;
    const box = this.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = this.tooltip;
    const left = box.left + x + 14 + width < innerWidth - 8 ? box.left + x + 14 : box.left + x - 14 - width;
    this.tooltip.style.left = `${Math.max(left, 4)}px`;
    this.tooltip.style.top = `${Math.max(Math.min(box.top + y, innerHeight - height - 8), 4)}px`;
  }

  /** Return a PNG of the chart with its title and legend. @param {string} title @returns {Promise<Blob | null>} */
  picture(title) {
    const { clientWidth: width, clientHeight: height } = this;
    const legend = this.legend();
    const columns = Math.max(Math.floor(width / 170), 1);
    const picture = document.createElement("canvas");
    picture.width = (width + 24) * PICTURE_SCALE;
    picture.height = (height + 50 + Math.ceil(legend.length / columns) * 18) * PICTURE_SCALE;
    const pen = /** @type {Pen} */ (picture.getContext("2d"));
    pen.fillStyle = themeColour("surface");
    pen.fillRect(0, 0, picture.width, picture.height);
    pen.scale(PICTURE_SCALE, PICTURE_SCALE);
    pen.fillStyle = themeColour("text");
    setFont(pen, 13, 600);
    pen.fillText(fitted(pen, title, width), 12, 24);
    setFont(pen, 11);
    legend.forEach(({ label, slot }, index) => {
      const [x, y] = [12 + (index % columns) * (width / columns), height + 50 + Math.floor(index / columns) * 18];
      Object.assign(pen, { strokeStyle: themeColour(seriesName(slot)), lineWidth: 2 });
      pen.setLineDash(dashesOf(slot));
      pen.stroke(new Path2D(`M${x} ${y - 4}h16`));
      pen.fillText(fitted(pen, label, width / columns - 30), x + 22, y);
    });
    pen.setLineDash([]);
    pen.lineWidth = 1;
    pen.translate(12, 34);
    if (this.current) this.draw(pen, this.current, width, height);
    return new Promise((resolve) => picture.toBlob(resolve));
  }
}
