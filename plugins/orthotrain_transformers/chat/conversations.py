"""Reads rows of chat and completion data: their ids, and which of those count in the loss."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orthotrain import DataFiles, DataSource, Example, UsageError
from orthotrain_transformers.chat.limits import sharing_limits
from orthotrain_transformers.chat.messages import (
    Conversation,
    Row,
    is_conversation,
    left_beside,
    read_conversation,
)
from orthotrain_transformers.chat.templates import (
    BREAK,
    MEMORY,
    Template,
    TemplateProblem,
    cannot_stay_text,
    has_template,
    require_short,
    template_mentions,
)
from orthotrain_transformers.chat.turns import Prompts, Rendering
from orthotrain_transformers.huggingface.tokenizer import Span

log = logging.getLogger("orthotrain.transformers")

_BATCH = 1 << 18  # characters that are encoded at once
_ROWS = 16  # that are read ahead
_ROW_COST = 128  # characters that a row counts for, however short
_END_OF_TEXT = "\x03"  # ASCII's


class _Rendered(NamedTuple):
    text: str
    spans: list[Span]  # the characters that count
    stops: int = 0  # how many of the spans end with a template's stop token
    before: tuple[int, ...] = ()  # ids that go in front of the text
    after: tuple[int, ...] = ()  # ids that follow the text, and count


class ChatSource(DataSource):
    """Tokenizes rows of chat data. Everything in a row reaches its tokens, or it is refused."""

    version = "4"
    template: ClassVar[type[Template]] = Template
    rendering: ClassVar[type[Rendering]] = Rendering

    def __init__(self, files: DataFiles) -> None:
        self.tokenizer, self.field = files.tokenizer, files.field
        self.is_dated = template_mentions(files.tokenizer, "strftime_now")
        self.today = files.date if self.is_dated else None
        self.dropped: Counter[str] = Counter()
        self._prompts: Prompts = {}

    @staticmethod
    def takes(row: Row, files: DataFiles) -> bool:
        return is_conversation(row, files.field, has_template=has_template(files.tokenizer))

    def examples(self, files: DataFiles) -> Iterator[Example]:
        tokenizer = self.tokenizer
        if not has_template(tokenizer):
            log.info("The tokenizer has no chat template, so a completion just follows its prompt.")
            self.stop_ids = self._stop_of_text(files) if tokenizer.end is None else [tokenizer.end]
        for batch in self._batches(files):
            if has_template(tokenizer):  # only now, so that a template's fault is told of a row
                self.stop_ids = self._template.stop_ids()
            texts, spans = [row.text for *_, row in batch], [row.spans for *_, row in batch]
            encoded = tokenizer.encode_spans(texts, spans)
            for (file, number, row), (ids, flags) in zip(batch, encoded, strict=True):
                if row.before or row.after:
                    ids = np.array([*row.before, *ids, *row.after])
                    flags = np.array([False] * len(row.before) + [*flags] + [True] * len(row.after))
                flags[:1] = False  # nothing comes before the first token to predict it from
                self._check_tokens(row, ids, flags, files.place(file, number))
                yield Example(file, number, ids, flags)

    def _stop_of_text(self, files: DataFiles) -> list[int]:
        """With no end token, a line end stops a completion, unless one has several lines."""
        stop = "\n"
        for file, number, row in replace(files, advance=lambda _: None).rows():
            answer = self._conversation(row, files.place(file, number)).messages[-1]
            if "\n" in answer.get("content", "")[:-1]:
                stop = _END_OF_TEXT
                break
        ids = self.tokenizer.encode(stop)[-1:]
        if self.tokenizer.decode(ids) != stop:
            raise UsageError(
                f"The tokenizer has no end token, and none for {stop!r} that could end the "
                f"completions of {files.paths[0]}, so the tuned model would never stop. Name an "
                "eos_token in its tokenizer_config.json."
            )
        return ids

    def _batches(self, files: DataFiles) -> Iterator[list[tuple[Path, int, _Rendered]]]:
        batch, size = [], 0
        for file, number, rendered in self._rendered_rows(files):
            self.dropped.update(self.tokenizer.dropped(rendered.text.replace(BREAK, "")))
            batch.append((file, number, rendered))
            size += len(rendered.text) + _ROW_COST
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
        yield batch

    def _rendered_rows(self, files: DataFiles) -> Iterator[tuple[Path, int, _Rendered]]:
        """A few at a time, under one limit on memory. Files and the tokenizer stay outside it."""
        rows, is_templated = files.rows(), has_template(self.tokenizer)
        if is_templated:
            _ = self._template
        while waiting := deque(islice(rows, _ROWS)):
            while waiting:
                done, size = [], 0
                with sharing_limits(MEMORY) if is_templated else nullcontext():
                    while waiting and size < _BATCH:
                        file, number, row = waiting.popleft()
                        rendered = self._rendered(row, files.place(file, number))
                        done.append((file, number, rendered))
                        size += len(rendered.text)
                yield from done

    def _rendered(self, row: Row, where: str) -> _Rendered:
        try:
            rendered = self._render(self._conversation(row, where), where)
            require_short(rendered.text)
            rendered.text.encode()
        except TemplateProblem as problem:
            raise UsageError(f"{where} {problem}") from problem
        except RecursionError:
            raise UsageError(f"{where} is nested too deeply to be read.") from None
        except MemoryError:
            raise UsageError(f"{where} takes over {MEMORY >> 20} MiB to be read.") from None
        except UnicodeEncodeError as error:  # JSON can spell one half of a surrogate pair
            half = error.object[error.start]
            raise UsageError(f"{where} holds {half!a}, which is half of a character.") from error
        return rendered

    def _conversation(self, row: Row, where: str) -> Conversation:
        return read_conversation(row, self.field, where)

    def _render(self, conversation: Conversation, where: str) -> _Rendered:
        tokenizer = self.tokenizer
        if has_template(tokenizer):
            found = self.rendering(self._template, conversation, self._prompts)
            return _Rendered(found.text, found.spans, found.stops)
        if not conversation.is_completion:
            raise UsageError(
                f"{where} holds messages, but the tokenizer has no chat template. Without one, a "
                "row can have only one prompt and its completion.\nUse the tokenizer of an "
                "instruction-tuned model, or put a chat_template.jinja in the tokenizer's folder."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        prompt += conversation.separator
        text = prompt + completion
        if problem := left_beside(conversation.beside, [text]):
            raise TemplateProblem(problem)
        after = tuple(x for x in self.stop_ids if not tokenizer.is_line_end(x))
        if not (after or completion.endswith("\n")):
            text += "\n"
        before = () if tokenizer.has_start(text) else tokenizer.start
        after = () if tokenizer.has_end_between(completion, "") else after
        return _Rendered(text, [(len(prompt), len(text))], 0, before, after)

    def _check_tokens(
        self, row: _Rendered, ids: NDArray[Any], counted: NDArray[np.bool_], where: str
    ) -> None:
        """A tokenizer may not find an added token in a text, or find one that was broken up."""
        if not counted.any():
            raise UsageError(f"{where} has no token of the assistant's to learn from.")
        if not has_template(self.tokenizer):
            return
        stops = self.stop_ids
        if sum(np.count_nonzero(counted & (ids == stop)) for stop in stops) < row.stops:
            raise UsageError(
                f"{where} has a turn whose end, {self.tokenizer.decode(stops[:1])}, the "
                "tokenizer splits into plain text, so the tuned model would never stop. Turn off "
                'its split_special_tokens, and that token\'s "normalized" and "single_word".'
            )
        if BREAK in row.text and (token := self._template.revived_token(row.text, ids)):
            raise UsageError(f"{where} {cannot_stay_text(token)}")

    @cached_property
    def _template(self) -> Template:
        return self.template(self.tokenizer, self.today)
