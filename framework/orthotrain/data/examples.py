"""What a plugin's data source is given and gives back, and how that becomes arrays."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from orthotrain.batch import Batch
from orthotrain.data.cache import Arrays
from orthotrain.data.corpus import OPENS, ROWS_IN_A_FILE
from orthotrain.data.formats import Advance, DataFile, Row
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Tokenizer

_BLOCK = 1 << 16  # tokens that are written at once
_BATCH_NAMES = "tokens", "targets", "documents", *dir(Batch)


@dataclass(frozen=True)
class DataFiles:
    """The files of one split of one of `data.path`, and the settings to read them with."""

    paths: list[Path]
    by_path: Mapping[Path, DataFile]
    tokenizer: Tokenizer
    field: str | None  # `data.field`
    encoding: str
    date: date  # on which the run began
    release: str | None = None  # that began the run, if it read its data by older rules
    advance: Advance = lambda _: None  # tells the progress bar how many more bytes were read

    @cached_property
    def first_row(self) -> Row | None:
        """It is None if the files have no rows. One that is bad is refused when it is read."""
        for file in (self.by_path[path] for path in self.paths):
            if file.format.rows:
                with suppress(UsageError), closing(file.format.rows(file)) as rows:
                    for _, row in rows:
                        return row
        return None

    def rows(self) -> Iterator[tuple[Path, int, Row]]:
        """Each row as JSON Lines would hold it, after its file and its number there."""
        files = [replace(self.by_path[path], advance=self.advance) for path in self.paths]
        for file in files:
            file.refuse_unreadable()
        if texts := [file for file in files if not file.format.rows]:
            raise UsageError(
                f"{DataFile.describe(texts)} is text, in a folder of conversations or other rows.\n"
                "Keep one kind in a folder, or mix them with data.path=[a,b]."
            )
        for file in files:
            for number, row in file.format.rows(file) if file.format.rows else ():
                yield file.path, number, row

    def place(self, file: Path, number: int) -> str:
        """Names a row in a message."""
        return self.by_path[file].place(number)


class Example(NamedTuple):
    """Tokens that stay together in one sample, and that attend to no other example's."""

    file: Path
    number: int  # of its row or line, for messages
    tokens: ArrayLike
    counted: ArrayLike = True  # for each token or for all, whether the loss counts it as a target
    starts: Sequence[int] = ()  # where further documents begin, such as the second of a pair
    tensors: Mapping[str, ArrayLike] = {}  # each has a value for each token, or one for all


class DataSource(ABC):
    """Turns the files that a plugin has claimed into examples, which are cached and packed."""

    version: str = ""  # change it when the same files would give other examples
    tensors: tuple[str, ...] = ()  # the names of each example's further tensors
    is_dated: bool = False  # whether its tokens depend on `DataFiles.date`
    # These two are read once `examples` has ended.
    stop_ids: Sequence[int] = ()  # at which a model that learned from it has finished
    dropped: Mapping[str, int] = {}  # the characters that got no token, and how often

    @abstractmethod
    def examples(self, files: DataFiles) -> Iterator[Example]: ...

    def cache_key(self, tokenizer: Tokenizer) -> list[Any]:
        """All that decides the examples, beyond the files and the `data` settings, as JSON."""
        name = f"{type(self).__module__}.{type(self).__qualname__}"
        return [name, self.version, self.tensors, tokenizer.settings()]


def example_dtypes(source: DataSource) -> dict[str, str]:
    """Those of the arrays that `example_blocks` gives beside the tokens. `Examples` has each."""
    if taken := [x for x in source.tensors if not x.isidentifier() or x in _BATCH_NAMES]:
        raise UsageError(f"{type(source).__name__} can't call a tensor {taken[0]!r}. Rename it.")
    further = {f"tensor-{name}": "<f4" for name in source.tensors}
    return {"starts": "<i8", "counted": "u1", **further, "places": "<i8"}


def example_blocks(source: DataSource, files: DataFiles) -> Iterator[Arrays]:
    """The examples' arrays, end to end. The last of the `starts` is the end of the last example."""
    numbers = {file: number for number, file in enumerate(files.paths)}
    pending, position, written = defaultdict[str, list[Any]](list), 0, 0
    for example in source.examples(files):
        if example.file not in numbers:
            raise UsageError(f"{type(source).__name__} was not given {example.file!r}.")
        arrays = _arrays(example, source, files)
        place = numbers[example.file] * ROWS_IN_A_FILE + example.number
        for kind, values in (arrays | {"starts": [position], "places": [place]}).items():
            pending[kind].append(values)
        position += len(arrays["tokens"])
        if position >= written + _BLOCK:
            yield {kind: np.concatenate(values) for kind, values in pending.items()}
            pending, written = defaultdict(list), position
    pending["starts"].append([position])
    yield {kind: np.concatenate(values) for kind, values in pending.items()}


def _arrays(example: Example, source: DataSource, files: DataFiles) -> dict[str, Any]:
    def refuse(what: str) -> UsageError:
        where = files.place(example.file, example.number)
        return UsageError(f"{where}, as {type(source).__name__} reads it, {what}.")

    tokens, vocabulary = np.asarray(example.tokens), files.tokenizer.vocab_size
    is_ids = tokens.ndim == 1 and tokens.size and tokens.dtype.kind in "iu"
    if not (is_ids and 0 <= tokens.min() <= tokens.max() < vocabulary):
        raise refuse(f"must have one or more token ids, each from 0 to {vocabulary - 1}")
    if example.tensors.keys() != set(source.tensors):
        raise refuse(f"has the tensors {list(example.tensors)}, and not {list(source.tensors)}")
    if not all(0 < start < len(tokens) for start in example.starts):
        raise refuse(f"has a document that starts outside its {len(tokens)} tokens")

    def for_each_token(name: str, values: ArrayLike, dtype: type) -> Any:
        if np.shape(values) not in ((), tokens.shape):
            raise refuse(f"has {len(tokens)} tokens, but {name} of shape {np.shape(values)}")
        return np.full(len(tokens), values, dtype)

    counted = for_each_token("counted", example.counted, bool).astype(np.uint8)
    # Nothing comes before a document's first token to predict it from.
    counted[0], counted[list(example.starts)] = 0, OPENS
    if 1 not in counted:
        raise refuse("has no token that counts in the loss")
    further = {f"tensor-{k}": for_each_token(k, x, np.float32) for k, x in example.tensors.items()}
    return {"tokens": tokens.astype(np.int64), "counted": counted, **further}
