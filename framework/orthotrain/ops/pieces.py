"""How a large call splits into smaller calls, so that its reference fits in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orthotrain.masks import DropoutKey

Region = tuple[slice, ...]  # an index into a tensor's leading axes; () is the whole tensor


@dataclass(frozen=True)
class Piece:
    """A call on regions of the arguments. Where pieces overlap, their results add up.

    So a weight, which no piece cuts, gets the sum of the pieces' gradients, and a scalar output
    such as a loss is the sum of theirs.
    """

    outputs: Region = ()  # the region of each output that it computes
    regions: Mapping[str, Region] = field(default_factory=dict)  # by argument; whole if left out
    changes: Mapping[str, Any] = field(default_factory=dict)  # new values for other arguments


# Takes a call's arguments by name, and the most elements that a piece's tensors should have.
Splitter = Callable[[Mapping[str, Any], int], Iterable[Piece]]


def one_piece(arguments: Mapping[str, Any], elements: int) -> list[Piece]:
    return [Piece()]


def by_rows(*names: str, weight: str | None = None) -> Splitter:
    """Split an op that treats each row alone. A row is the last axis of the first of `names`.

    `weight` names a matrix that the rows are multiplied by. The pieces are then sized for the
    product's rows, which may be longer.
    """

    def split(arguments: Mapping[str, Any], elements: int) -> Iterator[Piece]:
        *rows, width = arguments[names[0]].shape
        if weight:  # each piece handles the whole matrix, so smaller pieces would save nothing
            width = max(arguments[weight].shape)
            elements = max(elements, arguments[weight].numel())
        for region in tiles(rows, elements // max(width, 1)):
            yield Piece(region, dict.fromkeys(names, region))

    return split


def by_samples(*names: str) -> Splitter:
    """Split an op that treats each sample alone, along the first axis.

    Each piece gets a dropout key that starts at its first sample.
    """

    def split(arguments: Mapping[str, Any], elements: int) -> Iterator[Piece]:
        shape = arguments[names[0]].shape
        for region in tiles(shape[:1], elements // max(shape[1:].numel(), 1)):
            keys = {
                name: from_sample(key, region[0].start)
                for name, key in arguments.items()
                if isinstance(key, DropoutKey) and region
            }
            yield Piece(region, dict.fromkeys(names, region), keys)

    return split


def from_sample(key: DropoutKey, sample: int) -> DropoutKey:
    """The key of the part of a batch that starts at this sample."""
    return dataclasses.replace(key, first_sample=key.first_sample + sample)


def tiles(shape: Sequence[int], cells: int) -> Iterator[Region]:
    """Cover `shape` with regions of at most `cells` cells, cutting as few axes as that takes."""
    cells, inner = max(cells, 1), math.prod(shape[1:])
    if math.prod(shape) <= cells:
        yield tuple(slice(0, size) for size in shape)
        return
    height = max(cells // inner, 1)
    for start in range(0, shape[0], height):
        for rest in tiles(shape[1:], cells):
            yield slice(start, min(start + height, shape[0])), *rest
