// A table whose columns also say how it is sorted and exported.

import { h } from "../core/dom.js";
import { saveCsv } from "../core/files.js";
import { shown } from "../core/format.js";
import { param, setParams } from "../core/route.js";
import { exportButton } from "./controls.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => unknown} [value] What a CSV file has. A column without it is not exported.
 * @property {((row: Row) => View) | null} [cell] Left out, it shows the value. With null, it is only exported.
 * @property {string} [sort] The server's key for it.
 * @property {string} [kind] Classes: `number`, `tight`, `wrap`, `optional` on a narrow window, `untitled`.
 */

/** @typedef {{sort: string, descending: boolean}} Order */

/** Return the order that the URL names. @template {string} T @param {readonly T[]} keys The first is the default. */
export function orderIn(keys, descends = false) {
  const sort = keys.find((key) => key === param("sort").replace(/^-/, ""));
  return sort ? { sort, descending: param("sort").startsWith("-") } : { sort: keys[0], descending: descends };
}

/** @template Row @param {Column<Row>} column @param {Order} [order] */
function header({ title, sort, kind }, order) {
  const label = h("span", {}, title);
  if (!sort || !order) return h("th", { scope: "col", class: kind }, label);
  const isSorted = order.sort === sort;
  const onclick = () => setParams({ sort: isSorted && !order.descending ? `-${sort}` : sort, page: null });
  const direction = isSorted ? (order.descending ? "descending" : "ascending") : null;
  return h(
    "th",
    { scope: "col", class: kind, "aria-sort": direction },
    h("button", { type: "button", onclick }, label),
  );
}

/**
 * @template Row
 * @param {string} label @param {Column<Row>[]} columns @param {Row[]} rows
 * @param {{order?: Order, key?: (row: Row) => unknown, isCurrent?: (row: Row) => boolean}} options
 */
export function table(label, columns, rows, { order, key, isCurrent } = {}) {
  const visible = columns.filter((column) => column.cell !== null);
  const body = rows.map((row) =>
    h(
      "tr",
      { key: key?.(row), "aria-current": isCurrent?.(row) || null },
      visible.map(({ cell, value, kind }) => h("td", { class: kind }, cell ? cell(row) : shown(value?.(row)))),
    ),
  );
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      visible.map((column) => header(column, order)),
    ),
  );
  return h("div.scroller", {}, h("table", { "aria-label": label }, head, h("tbody", {}, body)));
}

/**
 * A button that saves all of a table's rows, also those on other pages.
 * @template Row @param {string} name @param {Column<Row>[]} columns @param {() => Row[] | Promise<Row[]>} allRows
 */
export function csvButton(name, columns, allRows) {
  const exported = columns.filter((column) => column.value);
  return exportButton("CSV", name, async () => {
    const rows = (await allRows()).map((row) => exported.map((column) => column.value?.(row)));
    saveCsv([exported.map((column) => column.title), ...rows], name);
  });
}
