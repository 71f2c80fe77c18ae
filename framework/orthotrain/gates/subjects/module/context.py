"""The context of checks on a user's model: the trials to run it on, and their references."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from orthotrain.errors import UsageError
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.bounds import add_noise
from orthotrain.gates.engine.checks import Cache, Context
from orthotrain.gates.engine.settings import Settings, includes
from orthotrain.gates.subjects.module.copies import copy_of
from orthotrain.gates.subjects.module.draws import NEUTRAL, Draws
from orthotrain.gates.subjects.module.references import Reference
from orthotrain.gates.subjects.module.subject import Subject, Switch
from orthotrain.gates.subjects.module.switches import (
    AUTOCAST,
    CHECKPOINT,
    COMPILE,
    DDP,
    across_ranks,
)
from orthotrain.gates.subjects.module.variants import Recipe

CACHED_BYTES = 1 << 29  # the most that the cached references' gradients may take


@dataclass(frozen=True)
class Trial:
    """The weights and the batch that a combination is tried on."""

    noisy: bool = False
    batch: str = ""  # a key of the subject's `more_batches`, or "" for its own batch
    training: bool = True

    def __str__(self) -> str:
        conditions = "noisy weights" * self.noisy, self.batch, "eval mode" * (not self.training)
        return ", ".join(filter(None, conditions))


class ModuleContext(Context):
    def __init__(
        self,
        subject: Subject,
        switches: Sequence[Switch],
        gate: GateConfig,
        seed: int,
        folder: Path | None,
    ) -> None:
        weights = list(subject.model.parameters())
        super().__init__(gate, weights[0].device, folder)
        self.subject, self.switches, self.seed = subject, switches, seed
        self.cache = Cache(size=max(2, CACHED_BYTES // (4 * sum(x.numel() for x in weights))))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.subject, self.switches, self.gate, self.seed, self.folder)

    def switches_in(self, settings: Settings) -> list[Switch]:
        """The switches in `settings`, in the order in which to apply them.

        Checkpoints wrap the blocks that other switches have patched, and DDP wraps everything.
        """
        chosen = [switch for switch in self.switches if includes(settings, switch.setting)]
        chosen.sort(key=lambda x: (x.name == DDP, x.name == COMPILE, x.name == CHECKPOINT))
        if settings.get(CHECKPOINT) == "reentrant" and chosen[-1].name == DDP:
            # DDP's search for unused weights would miss those inside a reentrant checkpoint.
            step = partial(across_ranks, find_unused=False)
            chosen[-1] = dataclasses.replace(chosen[-1], step=step)
        return chosen

    def trials(self, settings: Settings) -> list[Trial]:
        """The trials for these settings.

        One switch gets them all, and several get the cheap ones.
        """
        thorough = len(settings) < 2 or self.level == "full"
        batches = "", *(self.subject.more_batches if thorough else ())
        is_slow = AUTOCAST in settings and self.device.type == "cpu"  # often 20 times fp32's time
        weights = (False, True) if thorough or not is_slow else (False,)
        return [Trial(noisy, batch) for batch in batches for noisy in weights]

    def recipe(
        self, trial: Trial, switches: Sequence[Switch] = (), *, widened: bool = False
    ) -> Recipe:
        subject = self.subject
        return Recipe(
            self._noisy_model if trial.noisy else subject.model,
            subject.more_batches[trial.batch] if trial.batch else subject.batch,
            subject.loss or _own_loss,
            self.seed,
            self.device,
            switches,
            given=subject.model,
            outputs=subject.compare_outputs and not any(x.rearranges for x in switches),
            training=trial.training,
            widened=widened,
        )

    def reference(
        self,
        trial: Trial,
        switches: Sequence[Switch] = (),
        *,
        neutral: bool = False,
        traces: bool = False,
    ) -> Reference:
        """The reference for a trial, with its samples arranged by `switches`.

        With `neutral`, its random draws are replaced by constants.
        """
        recipe = self.recipe(trial, switches, widened=True)
        draws: Draws | None = NEUTRAL if neutral else None
        key = trial, neutral, traces, *((str(x), bool(x.model or x.context)) for x in switches)
        return self.cache.get(key, lambda: Reference(recipe, draws, traces=traces))

    @cached_property
    def _noisy_model(self) -> nn.Module:
        model = copy_of(self.subject.model)
        add_noise(model, self.seed)
        return model


def _own_loss(model: nn.Module, batch: Any) -> Tensor:
    loss = getattr(model(**batch), "loss", None)
    if loss is None:
        raise UsageError(
            "The model's output has no .loss.\nPut labels in the batch, or pass "
            "loss=lambda model, batch: ..."
        )
    found: Tensor = loss
    return found
