"""What `orthotrain bench` asks of a training step, ours or a peer's."""

from collections.abc import Mapping

from torch import Tensor, nn

import orthotrain


class TimedStep:
    """Subclass it, and offer an instance in `orthotrain_step_peers`. Making one must be quick."""

    model: nn.Module  # set by `build`
    uses_graphs = False

    def check(self, plan: "orthotrain.RunPlan") -> None:
        """Raise `Declined` unless this can do the plan's work here."""

    def load(self, plan: "orthotrain.RunPlan") -> None:
        """Import what `build` needs. This is in the timing's own process, and off the clock."""

    def build(self, plan: "orthotrain.RunPlan") -> None:
        """Make the model and its optimizer, on `plan.ops.device`."""
        raise NotImplementedError

    def take(self, step: int) -> Tensor | Mapping[str, float]:
        """Train on `plan.batch(step)` without waiting for a GPU. Give the loss, or the metrics."""
        raise NotImplementedError

    def state_bytes(self) -> int:
        """The size of the optimizer's state, which by default is AdamW's two moments."""
        return 2 * sum(x.nbytes for x in self.model.parameters() if x.requires_grad)
