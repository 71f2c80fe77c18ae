"""What the checks of a user's model share: its weights and batches, and their oracles."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from orthotrain import Config, GateConfig, Measure, UsageError
from orthotrain.gates import (
    NEUTRAL,
    Cache,
    Context,
    Settings,
    add_noise,
    all_hold,
    includes,
    one_line,
    seed_generators,
    size_of,
)
from orthotrain_modules.batches import Rows, Samples, Sampling, are_equal
from orthotrain_modules.copies import Blueprint, Refused
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.samples import Verdict, against_samples
from orthotrain_modules.subjects import Subject, Switch, copy_of
from orthotrain_modules.switches import (
    AUTOCAST,
    CHECKPOINT,
    COMPILE,
    DDP,
    FSDP,
    under_ddp,
)

CACHED_BYTES = 1 << 29  # the most that the cached oracles' gradients may take
# Two passes count as equal if their gradients differ by less than this share. A different order of
# summation gives far less, and different dropout masks give far more.
REPEATS_WITHIN = 1e-3
DRAWING_COLLATOR = "collate draws random numbers, so a part isn't what it is in the whole batch"


@dataclass(frozen=True)
class Conditions:
    """The weights and the batch that a combination is tried on."""

    noisy: bool = False
    batch: str = ""  # a key of the subject's `more_batches`, or "" for its own batch
    training: bool = True

    def __str__(self) -> str:
        words = "noisy weights" * self.noisy, self.batch, "eval mode" * (not self.training)
        return ", ".join(filter(None, words))

    def label(self, measures: Iterable[Measure]) -> list[Measure]:
        """Name them in each failing measure. The model and batch as given need no name."""
        label = f" ({self})" if str(self) else ""
        return [x if x.holds else dataclasses.replace(x, what=x.what + label) for x in measures]


class ModuleContext(Context):
    widens = True  # whether the reference has 16-bit weights and inputs in fp32

    def __init__(
        self,
        subject: Subject,
        gate: GateConfig,
        seed: int,
        switches: Sequence[Switch] = (),
        user_switches: Sequence[str] = (),  # the names of those that the user wrote
    ) -> None:
        weights = list(subject.model.parameters())
        super().__init__(gate, weights[0].device)
        self.subject, self.switches, self.user_switches = subject, switches, user_switches
        self.seed = Config(seed=seed).seed  # which refuses a bad one
        self.cache = Cache(size=max(2, CACHED_BYTES // (4 * sum(x.numel() for x in weights))))

    def sound_oracle(self) -> RoundingOracle:
        """The oracle as given. Raises `UsageError` if nothing could be compared with it."""
        try:
            oracle = self.oracle(Conditions())
            again = oracle.run()[0].gradients
        except Refused as error:
            raise UsageError(f"With no switch on, the loss can't be computed: {error}") from error
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"With no switch on, backward raised {one_line(error)}") from error
        if not oracle.is_finite:
            raise UsageError("With no switch on, the loss or a gradient is not finite.")
        if not oracle.has_gradient:
            raise UsageError(
                "With no switch on, every gradient is zero, so nothing can be checked."
            )
        change = sum(size_of(x - again[name]) for name, x in oracle.truth.gradients.items())
        if change > max(REPEATS_WITHIN, oracle.reader.epsilon) * sum(map(size_of, again.values())):
            raise UsageError(
                "The model gives different gradients each time under one seed, so no two passes "
                "can be compared.\nHave it draw from the generators of PyTorch, NumPy or Python, "
                "and keep no state outside the model."
            )
        return oracle

    def switches_in(self, settings: Settings) -> list[Switch]:
        """The switches in `settings`, in the order in which to apply them.

        Checkpoints wrap the blocks that other switches have patched, and DDP wraps everything.
        """
        chosen = [switch for switch in self.switches if includes(settings, switch.setting)]
        chosen.sort(key=lambda x: [x.name == one for one in (DDP, COMPILE, FSDP, CHECKPOINT)])
        if settings.get(CHECKPOINT) == "reentrant" and chosen[-1].name == DDP:
            # DDP's search for unused weights would miss those inside a reentrant checkpoint.
            step = partial(under_ddp, find_unused=False)
            chosen[-1] = dataclasses.replace(chosen[-1], step=step)
        return chosen

    def conditions_for(self, settings: Settings) -> Iterator[Conditions]:
        """All conditions for one switch, and the cheap ones for several.

        Those are left out in which the noise that we add to the weights breaks the model.
        """
        thorough = len(settings) < 2 or self.level == "full"
        is_alone = len(self.subject.samples or ()) == 1  # it has nothing to be batched with
        batches = "", *(self.subject.more_batches if thorough or is_alone else ())
        is_slow = AUTOCAST in settings and self.device.type == "cpu"  # often 20 times fp32's time
        skips_noise = is_slow and not (thorough or self.oracle(Conditions()).hides_a_branch)
        weights = (False,) if skips_noise else (False, True)
        for conditions in (Conditions(noisy, batch) for batch in batches for noisy in weights):
            try:
                usable = self.oracle(conditions).is_finite
            except Refused:
                usable = False
            if usable or not conditions.noisy:
                yield conditions

    def blueprint(self, conditions: Conditions, switches: Sequence[Switch] = ()) -> Blueprint:
        subject = self.subject
        splits = any(x.splits for x in switches) and not conditions.batch
        return Blueprint(
            self._noisy_model if conditions.noisy else subject.model,
            subject.more_batches[conditions.batch] if conditions.batch else subject.batch,
            subject.loss or _own_loss,
            self.seed,
            self.device,
            switches,
            given=subject.model,
            sampling=self.sampling if splits else Rows(),
            buffers=not any(x.step for x in switches),  # more passes rightly move them more
            outputs=subject.compare_outputs and not any(x.rearranges for x in switches),
            training=conditions.training,
        )

    def oracle(
        self,
        conditions: Conditions,
        switches: Sequence[Switch] = (),
        *,
        neutral: bool = False,
        traced: bool = False,
    ) -> RoundingOracle:
        """The oracle for some conditions, with its samples arranged by `switches`.

        With `neutral`, its random draws are replaced by constants.
        """
        plain = self.blueprint(conditions, switches)
        blueprint = dataclasses.replace(plain, widened=self.widens, traced=traced)
        key = conditions, neutral, traced, *((str(x), bool(x.model or x.context)) for x in switches)
        return self.cache.get(key, lambda: RoundingOracle(blueprint, NEUTRAL if neutral else None))

    @cached_property
    def batch_verdict(self) -> Verdict:
        """How the batch compares with its samples alone."""
        given = self._given_sampling
        if not self.collates_alike:
            return Verdict(given, [], DRAWING_COLLATOR)
        plain = dataclasses.replace(self.blueprint(Conditions()), widened=True, outputs=False)
        return against_samples(plain, given)

    @cached_property
    def collates_alike(self) -> bool:
        """Whether the subject's `collate`, if it has one, draws no random numbers."""
        if isinstance(given := self._given_sampling, Rows):
            return True
        batches = []
        for seed in range(2):
            seed_generators(seed, self.device)
            batches.append(given.batch())
        return are_equal(*batches)

    @property
    def _given_sampling(self) -> Sampling:
        samples, collate = self.subject.samples, self.subject.collate
        return Samples(samples, collate) if samples and collate else Rows()

    @cached_property
    def sampling(self) -> Sampling:
        """How switches split the batch. If it fails, they don't mend it by collating it anew."""
        sampling, batch = self.batch_verdict.sampling, self.subject.batch
        is_sound = all_hold(self.batch_verdict.measures)
        return sampling if is_sound or are_equal(sampling.of(batch).batch(), batch) else Rows()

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
