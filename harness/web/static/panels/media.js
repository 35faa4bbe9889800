// The images and texts that a trial has logged, each with a slider over its steps.

import { urlOf } from "../core/api.js";
import { h, inputOf } from "../core/dom.js";
import { count } from "../core/format.js";
import { load } from "../core/loading.js";
import { numberParam, setParams } from "../core/route.js";
import { pager, paging } from "../widgets/controls.js";
import { card, command, empty, loaded } from "../widgets/display.js";

/** @param {number} trialId @param {Schemas["MediaSeries"]} series */
function seriesCard(trialId, { tag, kind, count: items, latest }) {
  const name = `${kind}:${tag}`;
  const index = Math.min(Math.max(Math.floor(numberParam(name, items)), 0), items - 1);
  const query = { trial_id: trialId, kind, tag, offset: index, limit: 1 };
  const item =
    (index < items - 1 && load("/trials/{trial_id}/media/{kind}", query, { slot: tag }).data?.items[0]) || latest;
  /** At the last item, it follows new ones. @param {Event} event */
  const oninput = (event) =>
    setParams({ [name]: inputOf(event).valueAsNumber < items - 1 ? inputOf(event).value : null });
  const slider = h("input", {
    type: "range",
    min: 0,
    max: items - 1,
    value: index,
    "aria-label": `Step of ${tag}`,
    oninput,
  });
  const source = urlOf("/trials/{trial_id}/images/{image_id}", { trial_id: trialId, image_id: item.id });
  const content =
    item.text === null
      ? h(
          "a.picture",
          { href: source, target: "_blank" },
          h("img", { src: source, alt: `${tag} at step ${item.step}` }),
        )
      : h("pre.text", { tabindex: 0 }, item.text);
  const shown = card(tag, [items > 1 && slider, h("span.muted", {}, `Step ${count(item.step)}`)], content);
  return { ...shown, props: { ...shown.props, key: name } };
}

/** @param {Schemas["TrialOverview"]} trial */
export function mediaTab({ id }) {
  const page = paging(12);
  return loaded(load("/trials/{trial_id}/media", { trial_id: id, ...page }), ({ items, total }) => {
    if (total)
      return [
        h(
          "div.charts",
          {},
          items.map((series) => seriesCard(id, series)),
        ),
        pager(page, total, "tags"),
      ];
    const advice = h(
      "p",
      {},
      "What a trial or a script's own logger writes for TensorBoard appears here. In a trial class:",
    );
    return h(
      "div.card",
      {},
      empty(
        "No images or text",
        advice,
        command('context.get_tensorboard_writer().add_image("samples", image, batch_idx)'),
      ),
    );
  });
}
