"""Puts our kernels into one Transformers model. docs/patch.md has the rules."""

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


@dataclasses.dataclass(frozen=True, repr=False)
class PatchReport:
    """A patch that fits only some of the modules of its kind is in both tables."""

    subject: str  # the model's class, and where its patches were gated
    patched: dict[str, list[str]]  # the names of the modules that got each patch
    not_patched: dict[str, str]  # why the others didn't
    implementations: dict[str, str]  # of each patch's op

    def __repr__(self) -> str:
        lines = [self.subject]
        for name in PATCHES:
            if count := len(self.patched.get(name, ())):
                modules = f"{count} module{'s' * (count > 1)}"
                lines.append(f"  {name:<10} patched in {modules} ({self.implementations[name]})")
            if name in self.not_patched:
                line = f"  {name:<10} left alone. {self.not_patched[name]}"
                lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 13))
        return "\n".join(lines)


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
    kernels = Kernels(gate)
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
    report = model.patch_report = PatchReport(
        f"{type(model).__name__}, gated {described(precision)}",
        {name: list(found[name]) for name in gate.patches},
        reasons | {name: why[0].upper() + why[1:] for name, why in verdict.items()},
        {name: ops.names[name] for name in gate.patches},
    )
    return report
