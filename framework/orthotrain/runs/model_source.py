"""Trained weights in another library's format, as a plugin opens them."""

from abc import ABC, abstractmethod

from torch import Tensor

from orthotrain.config import ModelConfig
from orthotrain.files import Files
from orthotrain.tokenizer import Tokenizer


class ModelSource(ABC):
    """What `init_from`, `eval` and `load_model` open. Read nothing large until it is asked for."""

    @abstractmethod
    def model_config(self, base: ModelConfig) -> ModelConfig:
        """`base` in this model's shape, and with its class if that isn't `Decoder`."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """A state dict for the model that `model_config` describes."""

    def as_trained(self) -> ModelConfig:
        """A config with the dropout that it was trained with, and its whole context as length."""
        return ModelConfig(dropout=0.0)

    def tokenizer(self) -> Tokenizer | None:
        """With none, the user has to name one for text."""
        return None

    def model_files(self) -> Files:
        """Any config.json and generation_config.json, which checkpoints carry on to an export."""
        return {}
