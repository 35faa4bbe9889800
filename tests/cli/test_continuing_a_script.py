import pytest

SCRIPT = """
import sys, torch, harness
model = torch.nn.Linear(1, 1)
for step in harness.Loop(model).steps(int(sys.argv[1])):
    harness.report(loss=1 / (step + 1))
"""


@pytest.mark.slow
def test_a_greater_length_is_told_to_be_the_scripts_and_a_new_command_trains_on(harness):
    (harness.code / "train.py").write_text(SCRIPT)
    harness("run", harness.config("python train.py 2", 4))
    said = harness("experiment", "continue", 1, "--config", "searcher.max_length.batches=9", "-f")
    assert ("The script decides how long it trains" in said, harness.trial()["batches"]) == (True, 2)
    said = harness("experiment", "continue", 1, "-f", "--", "python", "train.py", 6)
    assert ("The script decides" in said, harness.trial()["batches"]) == (False, 6)
    assert said.count("Resuming at") == 1  # The earlier log is left out.
