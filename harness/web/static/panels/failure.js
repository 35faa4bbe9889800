import { h } from "../core/dom.js";
import { href } from "../core/route.js";
import { command, notice } from "../widgets/display.js";

/** Show why a trial has failed, and the commands that mend it. @param {Schemas["TrialOverview"]} trial @param {string} [title] */
export function failureNotice({ id, failure, diverged }, title = `Trial ${id} ${diverged ? "diverged" : "failed"}`) {
  if (!failure) return null;
  return notice(
    "bad",
    h("header", {}, h("h2", {}, title), h("a", { href: href(`/trials/${id}/logs`) }, "Open its log")),
    h("pre", {}, failure.cause),
    failure.remedies.map(({ purpose, command: line }) => h("div.remedy", {}, h("span", {}, purpose), command(line))),
  );
}
