"""The plain attributes that training changes on a script's objects."""

import re
import types
from collections.abc import Iterable, Mapping, Sequence

import torch

from harness.integrations.attachment.attachment import Attachment
from harness.integrations.attachment.data.resumable_loader import DataSettings, ResumableLoader
from harness.seeds import derive_seed
from harness.training.attributes.part import AttributesPart, saved_with, secret_test
from harness.training.attributes.tracker import AttributeTracker
from harness.training.state.restoring.new_inputs import NewInputs

# These objects run the training, and set themselves up in each process.
_MACHINERY = re.compile(r"(accelerate\.(accelerator|data_loader|optimizer|scheduler|state|tracking)|tqdm|rich)\b")


def is_machinery(thing: object) -> bool:
    return _MACHINERY.match(str(type(thing).__module__)) is not None


class ScriptObjects:
    def __init__(
        self,
        attachment: Attachment,
        roots: Mapping[str, object],
        models: Sequence[torch.nn.Module],
        closed: Iterable[object],
        optimizers: Sequence[torch.optim.Optimizer] = (),
        others: Sequence[object] = (),
    ) -> None:
        """Note the roots as they are built. The state of the models, optimizers and others is saved elsewhere."""
        self._attachment = attachment
        self._closed = {id(thing): thing for thing in closed}
        self._trained = {id(thing): thing for thing in (*models, *optimizers)}
        is_secret, saved = secret_test(attachment.spec.config.secrets), saved_with([*models, *others], optimizers)
        self.tracker = AttributeTracker(
            roots,
            attachment.backend.device,
            is_secret,
            saved,
            [*models, *optimizers, *others],
            is_closed=self._is_closed,
        )
        self.tracker.is_trusted = attachment.resumption is None or attachment.resumption.point.trusts_pickle
        self.part = AttributesPart(self.tracker, models)
        if attachment.resumption is not None:
            self.part.new_inputs = NewInputs.since(attachment.resumption.point.saved.manifest, attachment.spec)
        self._steps = 0

    def _is_closed(self, thing: object) -> bool:
        return id(thing) in self._closed or is_machinery(thing)

    def open_loader(self, source: object, first_pass: int = 0, index: int = 0) -> ResumableLoader:
        """Return the script's training loader in resumable form. From now on it saves its own data's attributes."""

        def is_closed(thing: object) -> bool:
            # A dataset may draw from a generator that is a module's variable, which workers have to seed.
            return (self._is_closed(thing) and not isinstance(thing, types.ModuleType)) or id(thing) in self._trained

        attachment, tracker = self._attachment, self.tracker
        seed, device = derive_seed(attachment.data_seed, index), attachment.backend.device
        settings = DataSettings(
            seed,
            attachment.ranks,
            device,
            tracker.is_secret,
            is_closed,
            tracker.plain_values_as_built,
            attachment.attempt.pace,
            self.part.new_inputs,
        )
        loader = ResumableLoader(source, settings, first_pass)
        loader.attributes.is_trusted = self.tracker.is_trusted
        self.tracker.leave_to(loader.attributes)
        return loader

    def accept_restored(self) -> str | None:
        """Call this after the last restore. Return why the attributes are not as training had left them, if so."""
        self.tracker.accept_restored()
        return self.part.departure

    def is_due_for_a_look(self) -> bool:
        """Count a step. Most of what a process sets up, it sets up early, so the 1st, 2nd, 4th... get a look."""
        self._steps += 1
        return self._steps.bit_count() == 1
