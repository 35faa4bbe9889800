"""The same trial with sharded weights for `xla_spmd.yaml`, and with Apex's opt levels for `apex.yaml`."""

from model_def import DigitsTrial

from trial_api import PyTorchTrialContext


class ShardedDigitsTrial(DigitsTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        context.mark_sharding(self.model.get_parameter("1.0.weight"), ("model", None, None, None))
        context.mark_sharding(self.model.get_parameter("5.weight"), (None, "model"))


class ApexDigitsTrial(DigitsTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        self.model, self.optimizer = context.configure_apex_amp(
            self.model, self.optimizer, opt_level=context.get_hparam("opt_level")
        )
