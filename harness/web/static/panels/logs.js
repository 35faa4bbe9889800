// A trial's log. It opens at the end, follows new lines while it is scrolled there, and loads older ones on request.

import { send } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { numberParam, param, setParams } from "../core/route.js";
import { button, searchBox, select } from "../widgets/controls.js";
import { card } from "../widgets/display.js";

/** @typedef {{trial_id: number, rank: number | null, search: string}} Query */

const LINES_IN_A_PAGE = 300;
const MOST_LINES_WHILE_FOLLOWING = 3000;

/** @param {string} text @param {string} search @returns {View} */
function highlighted(text, search) {
  if (!search) return text;
  const pieces = text.split(
    new RegExp(`(${search.replace(/[^\p{L}\p{N}]/gu, (each) => `\\u{${each.codePointAt(0)?.toString(16)}}`)})`, "giu"),
  );
  return pieces.map((piece, index) => (index % 2 ? h("mark", {}, piece) : piece));
}

class LogView extends HTMLElement {
  /** @type {Query | undefined} */
  #query;
  /** Oldest first. Each has the cursor before it, so that the oldest can be dropped. @type {{key: number, page: Schemas["LogPage"]}[]} */
  #pages = [];
  /** @type {Pick<Schemas["LogPage"], "newer" | "unfinished">} */
  #end = { newer: null, unfinished: null };
  #status = "Loading…";
  #keys = 0;
  #isFetching = false;
  #isBehind = false;
  #follow = () => this.#fetch("newer");

  /** @param {Query} query */
  set spec(query) {
    if (JSON.stringify(query) === JSON.stringify(this.#query)) return;
    this.#query = query;
    this.#pages = [];
    this.#end = { newer: null, unfinished: null };
    this.#isFetching = false;
    this.#fetch("newer");
  }

  connectedCallback() {
    window.addEventListener("refresh", this.#follow);
    this.onscroll = () => this.#isBehind && this.#follow();
  }

  disconnectedCallback() {
    window.removeEventListener("refresh", this.#follow);
  }

  get #isAtTheEnd() {
    return this.scrollHeight - this.scrollTop - this.clientHeight < 30;
  }

  /** @param {"older" | "newer"} direction */
  async #fetch(direction) {
    const query = this.#query;
    // New lines wait for whoever has scrolled up to read, since they might push those lines out.
    if (direction === "newer") this.#isBehind = this.#isFetching || (this.#pages.length > 0 && !this.#isAtTheEnd);
    if (!query || this.#isFetching || (direction === "newer" && this.#isBehind)) return;
    this.#isFetching = true;
    const isFirst = !this.#pages.length;
    const cursor = direction === "older" ? { before: this.#pages[0].page.older } : { after: this.#end.newer };
    const answer = await send("get", "/trials/{trial_id}/logs", { ...query, ...cursor, limit: LINES_IN_A_PAGE }).catch(
      (error) => /** @type {Error} */ (error),
    );
    if (query !== this.#query) return;
    this.#isFetching = false;
    if (answer instanceof Error) this.#status = answer.message;
    else this.#take(answer, direction);
    this.#draw(direction);
    // One page of a search reads only so much of the log.
    const hasFoundNothing = !(answer instanceof Error) && answer.older && !answer.lines.length;
    if (hasFoundNothing && (isFirst || direction === "older") && this.isConnected) await this.#fetch("older");
    if (this.#isBehind) await this.#fetch("newer");
  }

  /** @param {Schemas["LogPage"]} page @param {"older" | "newer"} direction */
  #take(page, direction) {
    const entry = { key: this.#keys++, page };
    this.#status =
      this.#query?.search || this.#query?.rank !== null ? "No line matches." : "Nothing has been logged yet.";
    if (direction === "older") {
      this.#pages.unshift(entry);
      return;
    }
    const followsOn = this.#pages.length > 0 && !page.older;
    if (!followsOn) this.#pages = [entry];
    else if (page.lines.length) this.#pages.push({ ...entry, page: { ...page, older: this.#end.newer } });
    this.#end = page;
    while (this.#pages.reduce((sum, each) => sum + each.page.lines.length, 0) > MOST_LINES_WHILE_FOLLOWING)
      this.#pages.shift();
  }

  /** @param {"older" | "newer"} direction */
  #draw(direction) {
    const fromTheEnd = direction === "older" || !this.#isAtTheEnd ? this.scrollHeight - this.scrollTop : 0;
    const { unfinished } = this.#end;
    let attempt = this.#pages[0]?.page.older ? 0 : 1;
    /** @param {Schemas["Line"]} line */
    const lineOf = (line) => {
      const divider = line.attempt !== attempt && h("div.divider", {}, `Attempt ${line.attempt}`);
      attempt = line.attempt;
      const tag = line.rank !== null && h("span.muted", {}, `[rank ${line.rank}] `);
      return [
        divider,
        h(
          "div.line",
          { class: line.text.startsWith("harness: ") && "ours" },
          tag,
          highlighted(line.text, this.#query?.search ?? ""),
        ),
      ];
    };
    const hasOlder = Boolean(this.#pages[0]?.page.older);
    const isEmpty = !unfinished && this.#pages.every(({ page }) => !page.lines.length);
    patch(this, [
      hasOlder &&
        button(isEmpty ? "Searching further back…" : "Load older lines", () => this.#fetch("older"), {
          class: "small",
        }),
      this.#pages.map(({ key, page }) => h("div", { key }, page.lines.map(lineOf))),
      unfinished && h("div.unfinished", {}, lineOf(unfinished)),
      isEmpty && !hasOlder && h("p.muted", {}, this.#status),
    ]);
    this.scrollTop = this.scrollHeight - fromTheEnd;
  }
}

customElements.define("log-view", LogView);

/** @param {Schemas["TrialOverview"]} trial */
export function logsTab({ id, ranks }) {
  const rank = numberParam("rank", -1);
  const each = Array.from(
    { length: ranks },
    (_, index) => /** @type {[string, string]} */ ([`${index}`, `Rank ${index}`]),
  );
  const tools = [
    ranks > 1 && select("Rank", [["", "All ranks"], ...each], param("rank"), (chosen) => setParams({ rank: chosen })),
    searchBox("find", "Search the log"),
  ];
  const spec = { trial_id: id, rank: rank < 0 ? null : rank, search: param("find") };
  return card("Log", tools, h("log-view", { spec, tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" }));
}
