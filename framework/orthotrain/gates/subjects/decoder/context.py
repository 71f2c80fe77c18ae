"""The context for checks on a whole model. It shrinks the user's model so that they run fast."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from orthotrain.config import ModelConfig
from orthotrain.errors import Declined
from orthotrain.gates.calls.context import OpContext, chosen_ops, dtype_of
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.subjects.decoder.settings import ATTENTION_DROPOUT, DOCUMENTS, DROPOUT, WINDOW
from orthotrain.ops.contract import Request
from orthotrain.registry import model_request

SEQUENCE_LENGTH = 141  # ends inside the second tile of 128
INTERPRETED_LENGTH = 37  # the interpreter takes milliseconds for each row


class DecoderContext(OpContext):
    @property
    def own_model(self) -> bool:
        """Whether the model has a class of the user's own in it."""
        return bool(self.config.model.own_classes)

    def parts_in_use(self, op: str) -> tuple[str, ...]:
        """The ops that a fusion replaces under this model's settings."""
        request = model_request(op, self.config.model, self.device, torch.float32)
        return self.registry.op(op).parts_in_use(request.arguments)

    @functools.cached_property
    def models(self) -> "SmallModels":
        return SmallModels(self)


class SmallModels:
    """A few small shapes of the user's model, since an implementation may decline the first."""

    def __init__(self, context: OpContext) -> None:
        self.context = context
        self.length = INTERPRETED_LENGTH if context.interpreted else SEQUENCE_LENGTH
        self.widest_window = self.length // 3 + 2  # a wider one hides too few keys to matter
        self._reasons = functools.cache(self._ask)
        self._shapes = {narrow: list(self._shrunk(narrow)) for narrow in (False, True)}

    def serving(self, settings: Settings, *, narrow: bool = False) -> ModelConfig:
        """The first small model that no implementation in the combination declines.

        Raises `Declined` if there is none.
        """
        refusals = []
        for shape in self.candidates(settings, narrow=narrow):
            refusal = self._refusal(settings, shape)
            if not refusal:
                return shape
            refusals.append(refusal)
        raise refusals[0]

    def candidates(self, settings: Settings, *, narrow: bool = False) -> Iterator[ModelConfig]:
        p, attention_p = settings.get(DROPOUT, 0.0), settings.get(ATTENTION_DROPOUT)
        for shape in self._shapes[narrow]:
            window = settings.get(WINDOW, shape.window)
            yield dataclasses.replace(
                shape, dropout=p, attention_dropout=attention_p, window=window
            )

    def request(self, op: str, shape: ModelConfig, settings: Settings) -> Request:
        device, dtype = self.context.device, dtype_of(settings)
        return model_request(op, shape, device, dtype, documents=DOCUMENTS in settings)

    def _refusal(self, settings: Settings, shape: ModelConfig) -> Declined | None:
        for op, name in chosen_ops(settings).items():
            request = self.request(op, shape, settings)
            if reasons := self._reasons(op, name, dataclasses.replace(request, own_masks=True)):
                return self.context.find(op, name).declined("declines", reasons)
        return None

    def _ask(self, op: str, name: str, request: Request) -> list[str]:
        return self.context.find(op, name).reasons(request)

    def _shrunk_windows(self, model: ModelConfig) -> list[int | None]:
        """The small model's windows, narrowest first. None, for full attention, comes last."""
        windows = sorted({min(size, self.widest_window) for size in model.windows if size})
        return [*windows[:1], None] if None in model.windows else [*windows]

    def _shrunk(self, narrow: bool) -> Iterator[ModelConfig]:
        """Small versions of the user's model. `narrow` starts with the size that invariants use."""
        context = self.context
        yours = context.config.model
        layers = (1 if context.interpreted else 2) * (2 if narrow else 1)
        short = dataclasses.replace(
            yours,
            layers=layers,
            window=self._shrunk_windows(yours)[:layers],
            sequence_length=self.length,
            vocab_size=16 if narrow else 61,
        )

        def two_heads(size: int, mlp_width: int = 40) -> ModelConfig:
            kv_heads = 1 if yours.key_value_heads < yours.heads else None
            return dataclasses.replace(
                short,
                heads=2,
                kv_heads=kv_heads,
                head_dim=None,
                width=2 * size,
                mlp_width=mlp_width,
            )

        if narrow:
            yield two_heads(16)
        elif context.level == "brief" and not context.interpreted and yours.width <= 1024:
            yield short  # with so few combinations, the real width is affordable
        yield from (two_heads(yours.head_size), two_heads(64, 256), two_heads(128, 512), short)
