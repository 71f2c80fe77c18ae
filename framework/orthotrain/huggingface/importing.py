"""Reads a Hugging Face Llama for `init_from`. Transformers itself isn't needed."""

import contextlib
import logging
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.hub import find_file, read_json
from orthotrain.huggingface.llama import from_transformers, weight_layout
from orthotrain.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


class Pretrained:
    """A local folder or a hub name. Only config.json is fetched until more is asked for."""

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        path = find_file(self.source, "config.json")
        if path is None:
            raise UsageError(
                f"{source} has no config.json. Name a run's folder, or a Hugging Face Llama's "
                "folder or hub name."
            )
        self._config = read_json(path)
        self._shape = self.model_config(ModelConfig())

    def model_config(self, base: ModelConfig) -> ModelConfig:
        """`base` in this model's shape. Its sequence length and dropout stay as they are."""
        return from_transformers(self._config, base, self.source)

    def tokenizer(self) -> Tokenizer | None:
        """None for a local folder that was saved without one."""
        folder = Path(self.source).expanduser()
        if folder.is_dir() and not any((folder / name).exists() for name in _TOKENIZER_FILES):
            log.warning("%s has no tokenizer, so data.tokenizer decides the tokens.", self.source)
            return None
        return load_tokenizer(self.source)

    def weights(self) -> dict[str, Tensor]:
        """A state dict for `Decoder`, in fp32 on the CPU."""
        with contextlib.ExitStack() as stack:
            homes: dict[str, safe_open] = {}  # the file of each weight
            for path in self._weight_files():
                try:
                    file = stack.enter_context(safe_open(path, framework="pt"))
                except (SafetensorError, OSError) as error:
                    raise UsageError(f"{path} is damaged or cut short: {error}.") from error
                homes |= dict.fromkeys(file.keys(), file)

            def take(name: str, shape: tuple[int, ...]) -> Tensor:
                if name not in homes:
                    raise UsageError(f"{self.source} lacks the weight {name}.")
                tensor: Tensor = homes.pop(name).get_tensor(name)
                if tensor.shape != shape or tensor.dtype not in _FLOATS:
                    raise UsageError(
                        f"{self.source} has {name} as {tuple(tensor.shape)} in {tensor.dtype}, "
                        f"but its config.json calls for {shape} in a float of 16 bits or more."
                    )
                return tensor.float()

            weights = {
                ours: torch.cat([take(name, shape) for name, shape in parts.items()])
                for ours, parts in weight_layout(self._shape).items()
            }
            if "lm_head.weight" in homes:  # some tied models save it all the same
                embedding = weights["embedding"]
                if not torch.equal(take("lm_head.weight", embedding.shape), embedding):
                    raise UsageError(
                        f"{self.source} has tie_word_embeddings=true, but an lm_head.weight of "
                        "its own. Set that to false in its config.json."
                    )
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        if extra := sorted(name for name in homes if not name.endswith("rotary_emb.inv_freq")):
            raise UsageError(
                f"{self.source} has {len(extra)} weights that its config.json doesn't account "
                f"for, such as {extra[0]}."
            )
        return weights

    def _weight_files(self) -> list[Path]:
        if single := find_file(self.source, "model.safetensors"):
            return [single]
        index = find_file(self.source, "model.safetensors.index.json")
        if index is None:
            raise UsageError(
                f"{self.source} has no model.safetensors, and orthotrain never unpickles a "
                "pytorch_model.bin. Load it in Transformers and call save_pretrained to convert it."
            )
        paths = []
        for name in sorted(set(read_json(index).get("weight_map", {}).values())):
            if not (path := find_file(self.source, name)):
                raise UsageError(f"{self.source} lacks {name}, which {index.name} lists.")
            paths.append(path)
        return paths
