"""The direction of a searcher's metric whose config does not give one."""

import re
from typing import Any

from harness.config.problems import shortened
from harness.config.sections.base import section_of
from harness.config.yaml.reader import Document

_SCORES = "acc|accuracy|auc|auroc|auprc|f1|precision|recall|iou|miou|bleu|rouge[12l]|reward|psnr|r2"
_QUALIFIERS = "top|at|epoch|macro|micro|weighted|mean|avg|score|val|valid|validation|eval|test"
_ENDS_IN_A_SCORE = re.compile(rf"(.*[^a-z])?({_SCORES})([^a-z]|{_QUALIFIERS})*")
_LOSSES = {"loss", "err", "error", "mse", "mae", "rmse", "nll", "perplexity", "ppl"}
_TURN_A_SCORE_AROUND = {"neg", "negative", "minus", "gap", "drop", "diff", "to", "std", "var"}
_SUBTRACTED = re.compile(r"^-|(^|[^a-z0-9])1-")


def is_smaller_better(metric: Any) -> bool | None:
    """Return False for the name of a score, such as `eval/f1_macro`, True for a loss's, and None for any other."""
    if not isinstance(metric, str):
        return None
    name = metric[-100:].lower()
    if (words := set(re.findall("[a-z]+", name))) & _LOSSES:
        return True
    is_turned_around = words & _TURN_A_SCORE_AROUND or _SUBTRACTED.search(name)
    return False if _ENDS_IN_A_SCORE.fullmatch(name) and not is_turned_around else None


def note_on_direction(metric: str, smaller_is_better: bool) -> str:
    size = "smaller" if smaller_is_better else "larger"
    return f"A {size} {shortened(metric)} is taken to be better. searcher.smaller_is_better decides that."


def choose_direction(document: Document) -> None:
    """Rank a score from its largest value, where the usual default would keep the worst trial and checkpoint."""
    searcher = section_of(document.value, "searcher")
    if searcher.get("smaller_is_better") is None and is_smaller_better(searcher.get("metric")) is False:
        searcher["smaller_is_better"] = False
        document.notices.append(note_on_direction(searcher["metric"], smaller_is_better=False))
