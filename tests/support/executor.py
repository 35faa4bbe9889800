"""The product's local executor, with warm processes that serve all tests and not only one home."""

from harness.executors.local.executor import LocalExecutor


class SharedExecutor(LocalExecutor):
    def __init__(self, unused_home, preloads):
        super().__init__(["torch.distributed.checkpoint", "harness.training.backends.fsdp", *preloads])
        self._same_for_all_tests = {"HARNESS_HOME": str(unused_home), "PYTEST_CURRENT_TEST": ""}

    def start(self, folder, spec, launch, variables, slots):
        """Hide the two variables that differ between tests from a trial class, since its warm process has them."""
        if not spec.config.entry.is_a_command:
            variables = variables | self._same_for_all_tests
        super().start(folder, spec, launch, variables, slots)
