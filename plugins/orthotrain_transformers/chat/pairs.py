"""Reads rows with a `chosen` and a `rejected` answer, each as a conversation of its own."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np

from orthotrain import DataFiles, Example, UsageError
from orthotrain_transformers.chat.conversations import ChatSource
from orthotrain_transformers.chat.messages import Row, decoded, first_keys, json_excerpt
from orthotrain_transformers.chat.templates import has_template

_SIDES = "chosen", "rejected"


class PairSource(ChatSource):
    """An example is both conversations, as two documents. Only the chosen one has targets.

    `preference` is 1 in the chosen one and -1 in the other, from the token at which they part.
    """

    tensors = ("preference",)

    @staticmethod
    def takes(row: Row, files: DataFiles) -> bool:
        return files.field is None and all(side in row for side in _SIDES)

    def examples(self, files: DataFiles) -> Iterator[Example]:
        sides = super().examples(_Sides(*(getattr(files, x.name) for x in fields(files))))
        for chosen, rejected in zip(sides, sides, strict=True):
            first, second = np.asarray(chosen.tokens), np.asarray(rejected.tokens)
            most = min(len(first), len(second)) - 1  # equal answers still get a token each
            shared = max(1, int(np.append(first[:most] != second[:most], True).argmax()))
            signs = [np.arange(len(first)) >= shared, -1 * (np.arange(len(second)) >= shared)]
            yield chosen._replace(
                tokens=np.concatenate([first, second]),
                counted=np.concatenate([np.asarray(chosen.counted), np.zeros(len(second), bool)]),
                starts=[len(first)],
                tensors={"preference": np.concatenate(signs)},
            )


class _Sides(DataFiles):
    """The files as if each pair were two rows of chat data."""

    def rows(self) -> Iterator[tuple[Path, int, Row]]:
        special = self.tokenizer.special_tokens() if has_template(self.tokenizer) else []
        for file, number, row in super().rows():
            where, row = self.place(file, number), {k: x for k, x in row.items() if x is not None}
            if isinstance(prompt := row.get("prompt"), str) and prompt.startswith(tuple(special)):
                raise UsageError(
                    f'{where} has a "prompt" that a chat template has already written out, and it '
                    "would be put through the template again. Give its messages, or its plain text."
                )
            for side in _SIDES:
                yield file, number, _conversation_of(row, side, where)


def _conversation_of(row: Row, side: str, where: str) -> Row:
    if side not in row:
        raise UsageError(
            f'{where} has no "{side}", only {first_keys(row)}. Every row of pairs must have both.'
        )
    rest = {name: x for name, x in row.items() if name not in _SIDES}
    if rest.get("messages") == row["chosen"]:  # many data sets repeat it there
        del rest["messages"]
    if taken := rest.keys() & {"messages", "completion"}:
        raise UsageError(f'{where} has "{min(taken)}" beside its pair, which would be left out.')
    answer = decoded(row[side])
    if not (isinstance(row[side], str) or (isinstance(answer, list) and answer)):
        raise UsageError(
            f'{where} has {json_excerpt(answer)} as its "{side}". Use a string, or a list of '
            "messages."
        )
    opener = answer[0] if isinstance(answer, list) and answer else None
    if isinstance(opener, dict) and opener.get("role") in ("system", "developer", "user"):
        return rest | {"messages": answer}  # a whole conversation, which any prompt must repeat
    if not rest.keys() & {"prompt", "instruction"}:
        raise UsageError(f'{where} has no "prompt" for its "{side}", only {first_keys(row)}.')
    return rest | {"completion": row[side]}
