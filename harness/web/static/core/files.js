// Hands files to the browser to save.

/** @param {string} url @param {string} name */
export function saveUrl(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name.replace(/[^\p{L}\p{N}.-]+/gu, "-") }).click();
}

/** @param {Blob} blob @param {string} name */
export function saveBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  saveUrl(url, name);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** A number keeps every digit, and text that a spreadsheet would run gets a leading quote. @param {unknown} value */
function csvCell(value) {
  if (value === null || value === undefined) return "";
  if (typeof value === "number" || value === "-Infinity") return String(value);
  const text = typeof value === "string" ? value : JSON.stringify(value);
  const safe = /^([\t\r\n]|\s*[=+\-@＝＋－＠])/.test(text) ? `'${text}` : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

/** @param {unknown[][]} rows */
export function csvOf(rows) {
  return rows.map((row) => `${row.map(csvCell).join(",")}\n`).join("");
}

/** @param {unknown[][]} rows @param {string} name */
export function saveCsv(rows, name) {
  saveBlob(new Blob([csvOf(rows)], { type: "text/csv" }), `${name}.csv`);
}
