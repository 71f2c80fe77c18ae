"""Puts our kernels into one Transformers model. docs/finetuning-reference.md has the rules."""

import dataclasses
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from orthotrain import Ops, UsageError
from orthotrain_transformers.library import pretrained_parts, quiet
from orthotrain_transformers.patching.gate import Gate, described
from orthotrain_transformers.patching.kernels import Kernels, Precision, generate, wrap_method
from orthotrain_transformers.patching.recognition import PATCHES, recognised

# Tokens × width². An H200 takes about 6 ms for a layer of this size, forward and backward, which is
# as long as the host takes to launch all of our kernels for it.
SMALL_LAYER = 2.5e10


@dataclasses.dataclass(frozen=True, repr=False)
class PatchReport:
    """A patch that fits only some of the modules of its kind is in both tables."""

    subject: str  # the model's class, and where its patches were gated
    patched: dict[str, list[str]]  # the names of the modules that got each patch
    not_patched: dict[str, str]  # why the others didn't
    implementations: dict[str, str]  # of each patch's op
    note: str = ""

    def __repr__(self) -> str:
        lines = [self.subject]
        for name in PATCHES:
            if count := len(self.patched.get(name, ())):
                modules = f"{count} module{'s' * (count > 1)}"
                lines.append(f"  {name:<10} patched in {modules} ({self.implementations[name]})")
            if name in self.not_patched:
                line = f"  {name:<10} left alone. {self.not_patched[name]}"
                lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 13))
        return "\n".join([*lines, *textwrap.wrap(self.note, 100)])


def patch(model: Any, ops: Ops | None = None) -> PatchReport:
    """`orthotrain_transformers.patch`. With a run's `ops`, the patches call those alone, and are
    gated for their device and dtype: under autocast, if the weights have another."""
    if not isinstance(model, torch.nn.Module) or not pretrained_parts(model):
        raise UsageError(
            f"patch takes a model of Transformers or PEFT, not a {type(model).__name__}."
        )
    model = pretrained_parts(model)[0]
    if isinstance(earlier := vars(model).get("patch_report"), PatchReport):
        if ops is not None:
            raise UsageError("This model is patched already, with other ops. Load it afresh.")
        return earlier
    gate = Gate(model, ops)
    width = getattr(model.config.get_text_config(), "hidden_size", 0)
    kernels = Kernels(gate, SMALL_LAYER / width if width and ops is None else 0)
    with quiet(), ThreadPoolExecutor(1) as thread:  # outside the caller's autocast and device
        found, reasons = thread.submit(recognised, model, kernels).result()
    gate.patches = [name for name in PATCHES if found[name]]
    device = model.device if model.device.type == "cuda" else torch.device("cpu")
    precision = Precision(device, model.dtype, False)
    if ops is not None:
        device = torch.empty(0, device=ops.device).device  # with its index
        precision = Precision(
            device, ops.dtype, ops.dtype != model.dtype and ops.dtype.itemsize == 2
        )
    ops, verdict = gate.judge(precision)
    gate.patches = [name for name in gate.patches if name not in verdict]
    kernels.chosen[precision] = ops, gate.patches
    for name in gate.patches:
        for one in found[name].values():
            one.install()
    if gate.patches and hasattr(model, "generate"):
        wrap_method(model, "generate", generate)
    note = ""
    if kernels.small and torch.cuda.is_available():
        note = (
            f"On a GPU, batches under about {kernels.small / width:,.0f} tokens use PyTorch's "
            "fused kernels for norms and unmasked attention, since those are quicker to launch."
        )
    report = model.patch_report = PatchReport(
        f"{type(model).__name__}, gated {described(precision)}",
        {name: list(found[name]) for name in gate.patches},
        reasons | {name: why[0].upper() + why[1:] for name, why in verdict.items()},
        {name: ops.names[name] for name in gate.patches},
        note,
    )
    return report
