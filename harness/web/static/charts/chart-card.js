import { h } from "../core/dom.js";
import { saveBlob } from "../core/files.js";
import { exportButton } from "../widgets/controls.js";

/**
 * A chart under its title, with buttons that save it.
 * @param {{title: string, subtitle?: string, chart: Tag, saveCsv: () => unknown, tools?: View, footer?: View,
 *   isWide?: boolean}} parts
 */
export function chartCard({ title, subtitle, chart, saveCsv, tools, footer, isWide }) {
  const name = subtitle ? `${title} (${subtitle})` : title;

  /** @param {HTMLElement} button */
  async function savePicture(button) {
    const element = button.closest("figure")?.querySelector("canvas")?.parentElement;
    const picture = await /** @type {import("./canvas-chart.js").CanvasChart<unknown>} */ (element).picture(name);
    if (picture) saveBlob(picture, `${[subtitle, title].filter(Boolean).join("-")}.png`);
  }

  const caption = h("h3", { title: name }, title, subtitle && h("span.muted", {}, ` ${subtitle}`));
  const buttons = h("div.tools", {}, exportButton("CSV", name, saveCsv), exportButton("PNG", name, savePicture), tools);
  const labelled = { ...chart, props: { role: "img", "aria-label": `Chart of ${name}`, ...chart.props } };
  return h(
    "figure.card.chart",
    { key: name, class: isWide && "wide" },
    h("header", {}, caption, buttons),
    labelled,
    footer,
  );
}
