"""Gates that plugins add."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass

from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.settings import ModelCheck
from orthotrain.measures import Measure
from orthotrain.registry import Ops


@dataclass(frozen=True)
class Gate:
    """A check of your own. It runs on enough combinations to meet every implementation.

    `check` is given bound ops, and returns or yields `Measure`s. It fails if one of them doesn't
    hold, or if it raises or returns False. Raising `Declined` skips it.
    """

    name: str
    check: Callable[[Ops], Iterable[Measure] | Measure | bool | None]
    _: KW_ONLY
    slow: bool = False  # it runs only at gate.level=full, or when gate.case names it


@dataclass(frozen=True)
class Custom(ModelCheck):
    layer = "custom"
    plugin: int  # its place in the registry, since two packages may use one name
    gate: str

    @property
    def label(self) -> str:
        return self.gate

    def measure(self, context: DecoderContext) -> Iterator[Measure]:
        gates = context.registry.plugins[self.plugin].collect("orthotrain_gates", Gate)
        answer = next(gate for gate in gates if gate.name == self.gate).check(
            context.ops(self.settings)
        )
        if answer is False:
            raise Mismatch("the gate returned False")
        if answer is None or answer is True:
            return
        for measure in [answer] if isinstance(answer, Measure) else answer:
            if not isinstance(measure, Measure):
                raise Mismatch(f"the gate gave {measure!r}, not an orthotrain.Measure")
            yield measure
