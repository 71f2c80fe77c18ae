"""The settings under `data`."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

from orthotrain.config.fields import Section, choice, require, require_declared_types, switch


@dataclass(kw_only=True)
class DataConfig(Section):
    """The corpus. A resume compares its tokens.

    The first three settings each take a string, or a list with one for each source of a mixture.
    Their type is Any because Hydra's schemas have no union of a string and a list.
    """

    # A file or a folder; Python's own help topics when unset.
    path: Any = choice(None, by_value=False)
    # Held-out data; when unset, a folder's val files or else the last tenth of the tokens.
    val_path: Any = choice(None, by_value=False)
    # The field or column of rows; when unset, a row's conversation or else its `text`.
    field: Any = choice(None, by_value=False)
    # Each source's share of samples; when unset, by the tokens that it trains on.
    weights: list[float] | None = choice(None)
    # Whether names such as val.jsonl and test/ hold files out of a folder.
    splits_by_name: bool = choice(True, by_value=False)
    shuffle: int = choice(0)  # another number gives the same seed another order of samples
    document_masks: bool = choice(False)  # a token attends only within its own document
    tokenizer: str = choice("bytes", by_value=False)  # `bytes`, a tokenizer.json, or a hub name
    # Leave out the characters that the tokenizer has no token for, and don't refuse them.
    drop_characters: bool = choice(False, by_value=False)
    encoding: str = choice("utf-8", by_value=False)  # of text files
    # The type of a .bin's ids; uint16 or what the tokenizer needs when unset.
    bin_dtype: str | None = choice(None, by_value=False)
    # Where tokens are cached; $ORTHOTRAIN_CACHE or ~/.cache/orthotrain when unset.
    cache_dir: str | None = switch(None)

    def __post_init__(self) -> None:
        require_declared_types("data.", self)
        known = self.bin_dtype in (None, "uint8", "uint16", "uint32", "int32", "int64")
        require(known, "data.bin_dtype", self.bin_dtype, "uint8, uint16, uint32, int32 or int64")
        sources = len(self.path) if isinstance(self.path, list | tuple) else 1
        require(sources > 0, "data.path", self.path, "a path, or a list of one or more")
        for name in "path", "val_path", "field":
            value, key = getattr(self, name), f"data.{name}"
            is_list = isinstance(value, list | tuple)
            items = list(value) if is_list else [value]
            may_be_unset = name != "path" or not is_list
            kinds = (str, int, float, os.PathLike, *[type(None)] * may_be_unset)
            fits = all(isinstance(x, kinds) for x in items) and (
                not is_list or len(items) == sources
            )
            require(fits, key, value, f"a string, or a list of {sources}, one for each source")
            items = [None if item is None else str(item) for item in items]
            vars(self)[name] = items if is_list else items[0]
        if (weights := self.weights) is not None:
            fits = isinstance(weights, Collection) and len(weights) == sources
            fits = fits and all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in weights)
            expected = f"a list of {sources}, one for each of data.path: 0 or more, and not all 0"
            require(fits and any(weights), "data.weights", weights, expected)

    def for_each_source(self, name: str) -> list[Any]:
        """The setting `path`, `val_path` or `field`, as a list with an item for each source."""
        value, sources = getattr(self, name), len(self.path) if isinstance(self.path, list) else 1
        return value if isinstance(value, list) else [value] * sources
