"""`objective.name=distill`: the KL divergence from a teacher's prediction of each token."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from orthotrain import (
    Batch,
    DropoutKey,
    Objective,
    Ops,
    Output,
    Tokenizer,
    UsageError,
    load_model,
    load_tokenizer,
    precision_name,
    require,
)
from orthotrain_finetune.logits import Logits, per_position


class Distill(Objective):
    reads_first_weights = False  # its `setup` only loads the teacher

    def __init__(self, teacher: str, temperature: float = 1.0) -> None:
        is_valid = type(temperature) in (int, float) and 0 < temperature < math.inf
        require(is_valid, "objective.options.temperature", temperature, "a number above 0")
        self.source, self.temperature = str(teacher), temperature

    def setup(self, model: nn.Module, ops: Ops) -> None:
        precision = precision_name(ops.dtype) if ops.dtype.itemsize == 2 else "fp32"
        try:
            self.teacher = load_model(self.source, device=str(ops.device), precision=precision)
        except UsageError as error:
            raise UsageError(f"objective.options.teacher can't be opened: {error}") from error

    def check_data(self, batch: Batch, tokenizer: Tokenizer) -> None:
        """Each id must mean the same to the teacher, which may know further special tokens."""
        theirs = load_tokenizer(self.source)
        ids = range(tokenizer.vocab_size)
        if theirs.vocab_size < len(ids) or tokenizer.decode(ids) != theirs.decode(ids):
            raise UsageError(
                f"The teacher {self.source} has another tokenizer than this run, so its tokens "
                "mean other things.\nUse a teacher of the same family, or for a new model, set "
                f"data.tokenizer={self.source}."
            )
        length = batch.tokens.shape[1]
        if length > (context := getattr(self.teacher, "context", None) or length):
            raise UsageError(
                f"The teacher {self.source} has a context of {context} tokens, and a sample has "
                f"{length}.\nSet model.sequence_length={context}."
            )

    def loss(self, model: nn.Module, batch: Batch, key: DropoutKey | None) -> Output:
        student = Logits.of(model, batch, key)
        try:
            with torch.no_grad():
                teacher = Logits.of(self.teacher, batch)
        except UsageError as error:
            raise UsageError(f"For the teacher {self.source}, {error}") from error
        divergences = per_position(self._divergences, student, teacher)
        return Output(divergences.where(batch.targets.flatten() != -100, 0).sum(), student.losses)

    def _divergences(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Times the temperature squared, which keeps the gradient's size (Hinton et al., 2015)."""
        shared = min(student.shape[1], teacher.shape[1])  # a head may have rows that no token uses
        ours, theirs = (
            (x / self.temperature).log_softmax(1) for x in (student, teacher[:, :shared])
        )
        divergences = kl_div(ours[:, :shared], theirs, reduction="none", log_target=True)
        return divergences.sum(1) * self.temperature**2
