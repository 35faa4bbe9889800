"""The direction of a searcher's metric whose config does not give one."""

import re
from typing import Any

from harness.config.problems import shortened
from harness.config.sections.base import section_of
from harness.config.yaml.reader import Document

_SCORES = "acc|accuracy|auc|auroc|auprc|f1|precision|recall|iou|miou|bleu|rouge[12l]|reward|psnr|r2"
_QUALIFIERS = "top|at|epoch|macro|micro|weighted|mean|avg|score|val|valid|validation|eval|test"
_ENDS_IN_A_SCORE = re.compile(rf"(.*[^a-z])?({_SCORES})([^a-z]|{_QUALIFIERS})*")
_TURNED_AROUND = re.compile(r"loss|err|neg|minus|gap|drop|diff|^-|^1\W")


def is_named_as_a_score(metric: Any) -> bool:
    """Return whether the name is that of a metric of which more is better, such as `val_acc` or `eval/f1_macro`."""
    if not isinstance(metric, str):
        return False
    name = metric[-100:].lower()
    return _ENDS_IN_A_SCORE.fullmatch(name) is not None and not _TURNED_AROUND.search(name)


def choose_direction(document: Document) -> None:
    """Rank a score from its largest value, where the usual default would keep the worst trial and checkpoint."""
    searcher = section_of(document.value, "searcher")
    if searcher.get("smaller_is_better") is None and is_named_as_a_score(searcher.get("metric")):
        searcher["smaller_is_better"] = False
        document.notices.append(
            f"A larger {shortened(searcher['metric'])} is taken to be better. searcher.smaller_is_better decides that."
        )
