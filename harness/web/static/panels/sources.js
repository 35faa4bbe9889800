// What an experiment ran: its config, its code, and where those came from.

import { h } from "../core/dom.js";
import { saveBlob } from "../core/files.js";
import { load } from "../core/loading.js";
import { hrefWith, numberParam, param, setParams } from "../core/route.js";
import { button, copyButton, pager, paging, searchBox, select } from "../widgets/controls.js";
import { card, empty, facts, loaded } from "../widgets/display.js";
import { csvButton, table } from "../widgets/table.js";

/** @typedef {Schemas["ExperimentOverview"]} Experiment */

/** @param {string} text @param {string} label */
function listing(text, label) {
  const lines = text.replace(/\r?\n$/, "").split("\n");
  const numbers = h("pre.muted", { "aria-hidden": true }, lines.map((_, index) => index + 1).join("\n"));
  return h(
    "div.listing",
    { key: label, tabindex: 0, role: "region", "aria-label": label },
    numbers,
    h("pre", {}, lines.join("\n")),
  );
}

/** @param {Experiment} experiment */
export function configTab({ id }) {
  return loaded(load("/experiments/{experiment_id}/config", { experiment_id: id }), ({ yaml }) => {
    const save = () => saveBlob(new Blob([yaml]), `experiment-${id}.yaml`);
    const tools = [
      h("span.muted.optional", {}, "With every default, and with secrets hidden"),
      copyButton(yaml),
      button("YAML", save, { class: "quiet small", title: "Save the config" }),
    ];
    return card("Config", tools, listing(yaml, "Config"));
  });
}

/** Return the version of the code that the URL names, and a menu of all. @param {Experiment} experiment */
function versionOf({ code_version: newest }) {
  const version = numberParam("version", newest);
  const options = Array.from(
    { length: newest },
    (_, index) => /** @type {[string, string]} */ ([`${index + 1}`, `Version ${index + 1}`]),
  );
  return {
    version,
    menu:
      newest > 1 &&
      select("Version of the code", options, String(version), (chosen) => setParams({ version: chosen, file: null })),
  };
}

/** @param {Experiment} experiment */
export function codeTab(experiment) {
  const { version, menu } = versionOf(experiment);
  const [which, page] = [{ experiment_id: experiment.id, version }, paging(50)];
  const files = load(
    "/experiments/{experiment_id}/files",
    { ...which, search: param("find"), ...page },
    { renewed: "never" },
  );
  const current = param("file") || files.data?.items[0]?.id;
  const links = loaded(files, ({ items, total }) => [
    h(
      "nav.files",
      { "aria-label": "Files" },
      items.map(({ id, name }) =>
        h(
          "a",
          { key: id, href: hrefWith({ file: id }), title: name, "aria-current": id === current ? "true" : null },
          name,
        ),
      ),
    ),
    !total && h("p.muted.padded", {}, "No file matches."),
    pager(page, total, "files"),
  ]);
  const text =
    current &&
    loaded(
      load("/experiments/{experiment_id}/files/{file_id}", { ...which, file_id: current }, { renewed: "never" }),
      (file) => {
        const why =
          "It may hold secrets, or it is a link, is larger than 256 KB or is no text. Code that release 0.1.0 copied is shown once it has been downloaded or has run again.";
        return card(
          file.name,
          file.text !== null && copyButton(file.text),
          file.text === null ? empty("This file is not shown", h("p", {}, why)) : listing(file.text, file.name),
        );
      },
    );
  return h(
    "div.split",
    {},
    card("Files", menu, h("div.padded", {}, searchBox("find", "Find a file")), links),
    h("div", {}, text),
  );
}

/** @param {Experiment} experiment */
export function provenanceTab(experiment) {
  const { version, menu } = versionOf(experiment);
  const provenance = load(
    "/experiments/{experiment_id}/provenance",
    { experiment_id: experiment.id, version },
    { renewed: "never" },
  );
  return loaded(provenance, (found) => {
    if (!found)
      return card(
        "Provenance",
        menu,
        empty("Not recorded", h("p", {}, "Release 0.1.0 did not record where code came from.")),
      );
    const { git } = found;
    const commit = git && [
      h("code", {}, git.commit),
      git.branch && ` on ${git.branch}`,
      git.dirty && ", with uncommitted changes",
    ];
    const packages = Object.entries(found.packages).filter(([name]) => name.includes(param("find").toLowerCase()));
    /** @type {import("../widgets/table.js").Column<[string, string]>[]} */
    const columns = [
      { title: "Package", value: ([name]) => name },
      { title: "Version", value: ([, number]) => number },
    ];
    const page = paging(15);
    return h(
      "div.halves",
      {},
      card(
        "Provenance",
        menu,
        facts([
          ["Commit", commit || "Its folder was in no git repository."],
          ["Command", h("code", {}, found.command)],
          ["Folder", h("code", {}, found.folder)],
          ["Host", found.host],
          ["Python", found.python],
        ]),
      ),
      card(
        "Packages",
        [searchBox("find", "Find a package"), csvButton("packages", columns, () => packages)],
        table("Packages", columns, packages.slice(page.offset, page.offset + page.limit)),
        pager(page, packages.length, "packages"),
      ),
    );
  });
}
