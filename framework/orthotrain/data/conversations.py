"""Reads rows of chat and completion data: their ids, and which of those count in the loss."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orthotrain.data.cache import Block
from orthotrain.data.formats import Row, has_rows, place_of, read_rows, require_whole_characters
from orthotrain.data.messages import FIELDS, Conversation, is_conversation, read_conversation
from orthotrain.data.templates import (
    ChatTemplate,
    TemplateProblem,
    cannot_stay_text,
    has_template,
    require_short,
)
from orthotrain.data.tokenizing import batched
from orthotrain.data.turns import Prompt, Rendering
from orthotrain.errors import UsageError
from orthotrain.tokenizer import BREAK, Span, Tokenizer, Tokens

RULES = "2"  # for the token cache; raise it when a row would get other tokens, or be refused
ROWS_IN_A_FILE = 1 << 40  # a row's `place` is file number * ROWS_IN_A_FILE + row number

_BATCH = 1 << 18  # characters that are encoded at once


class _Rendered(NamedTuple):
    place: int  # its file and row, as one number
    where: str  # its file and row, in words for a message
    text: str
    spans: list[Span]  # the characters that count
    stops: int = 0  # how many of the spans end with a template's stop token
    before: tuple[int, ...] = ()  # ids that go in front of the text
    after: tuple[int, ...] = ()  # ids that follow the text, and count


def holds_conversations(files: list[Path], encoding: str, field: str | None) -> bool:
    """Whether the first row of these files is chat data. `field` is `data.field`."""
    for file in filter(has_rows, files):
        rows = read_rows(file, encoding, [field or "text", *FIELDS], lambda _: None)
        with suppress(UsageError), closing(rows):  # a file that is bad is refused when it is read
            for _, row in rows:
                return is_conversation(row, field)
    return False


class ConversationReader:
    """Tokenizes rows of chat data. Everything in a row reaches its tokens, or it is refused."""

    template: ClassVar[type[ChatTemplate]] = ChatTemplate
    rendering: ClassVar[type[Rendering]] = Rendering

    def __init__(self, tokenizer: Tokenizer, field: str | None, today: date | None) -> None:
        self.tokenizer, self.field, self.today = tokenizer, field, today
        self.dropped = Counter[str]()  # the characters that got no token
        self._prompts: dict[str, Prompt] = {}

    def blocks(
        self, files: list[Path], encoding: str, advance: Callable[[int], None]
    ) -> Iterator[Block]:
        """The tokens, whether each is counted, and each conversation's start and place."""
        position = 0
        for batch in batched(self._rendered(files, encoding, advance), _BATCH):
            tokens, counted = [], []
            texts, spans = [row.text for row in batch], [row.spans for row in batch]
            for row, (ids, flags) in zip(
                batch, self.tokenizer.encode_spans(texts, spans), strict=True
            ):
                if row.before or row.after:
                    ids = np.array([*row.before, *ids, *row.after])
                    flags = np.array([False] * len(row.before) + [*flags] + [True] * len(row.after))
                flags[:1] = False  # nothing comes before the first token to predict it from
                if not flags.any():
                    raise UsageError(f"{row.where} has no token of the assistant's to learn from.")
                self._check_tokens(row, ids, flags)
                tokens.append(ids)
                counted.append(flags)
            *starts, position = np.cumsum([position, *map(len, tokens)])
            yield {
                "tokens": np.concatenate(tokens),
                "counted": np.concatenate(counted),
                "starts": np.array(starts),
                "places": np.array([row.place for row in batch]),
            }
        yield {"starts": np.array([position])}  # so that the last conversation has an end too

    def _rendered(
        self, files: list[Path], encoding: str, advance: Callable[[int], None]
    ) -> Iterator[_Rendered]:
        for index, file in enumerate(files):
            for number, row in read_rows(file, encoding, [self.field or "text", *FIELDS], advance):
                place, where = index * ROWS_IN_A_FILE + number, place_of(file, number)
                conversation = self._conversation(row, where)
                try:
                    rendered = self._render(conversation, place, where)
                    require_short(rendered.text)
                except TemplateProblem as problem:
                    raise UsageError(f"{where} {problem}") from problem
                except RecursionError:
                    raise UsageError(f"{where} is nested too deeply to be read.") from None
                require_whole_characters(rendered.text, where)
                self.dropped.update(self.tokenizer.dropped(rendered.text.replace(BREAK, "")))
                yield rendered

    def _conversation(self, row: Row, where: str) -> Conversation:
        return read_conversation(row, self.field, where)

    def _render(self, conversation: Conversation, place: int, where: str) -> _Rendered:
        tokenizer = self.tokenizer
        if has_template(tokenizer):
            found = self.rendering(self._template, conversation, self._prompts)
            return _Rendered(place, where, found.text, found.spans, found.stops)
        if not conversation.is_completion:
            raise UsageError(
                f"{where} holds messages, but the tokenizer has no chat template. Without one, a "
                'row can have only a "prompt" and a "completion".\nUse the tokenizer of an '
                "instruction-tuned model, or put a chat_template.jinja in the tokenizer's folder."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        text = prompt + completion
        if tokenizer.end is None and not completion.endswith("\n"):
            text += "\n"
        before = () if tokenizer.has_start(text) else tokenizer.start
        end = None if tokenizer.has_end_between(completion, "") else tokenizer.end
        after = () if end is None else (end,)
        return _Rendered(place, where, text, [(len(prompt), len(text))], 0, before, after)

    def _check_tokens(self, row: _Rendered, ids: Tokens, counted: NDArray[np.bool_]) -> None:
        """A tokenizer may not find an added token in a text, or find one that was broken up."""
        if not has_template(self.tokenizer):
            return
        stops = self._template.stop_ids
        if sum(map(ids[counted].tolist().count, stops)) < row.stops:
            raise UsageError(
                f"{row.where} has a turn whose end, {self.tokenizer.decode(stops[:1])}, the "
                "tokenizer splits into plain text, so the tuned model would never stop. Turn off "
                'its split_special_tokens, and that token\'s "normalized" and "single_word".'
            )
        if BREAK in row.text and (token := self._template.revived_token(row.text, ids)):
            raise UsageError(f"{row.where} {cannot_stay_text(token)}")

    @cached_property
    def _template(self) -> ChatTemplate:
        return self.template(self.tokenizer, self.today)
