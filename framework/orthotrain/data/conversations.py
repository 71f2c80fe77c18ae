"""Reads rows of chat and completion data: their ids, and which of those count in the loss."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orthotrain.data.cache import Block
from orthotrain.data.formats import (
    first_keys,
    has_rows,
    json_excerpt,
    place_of,
    read_rows,
    require_whole_characters,
)
from orthotrain.data.templates import (
    ChatTemplate,
    Conversation,
    Message,
    TemplateProblem,
    has_template,
    template_mentions,
)
from orthotrain.data.tokenizing import batched
from orthotrain.errors import UsageError
from orthotrain.tokenizer import Span, Tokenizer

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
LONGEST_CONVERSATION = 1 << 22  # characters
ROWS_IN_A_FILE = 1 << 40  # a row's `place` is file number * ROWS_IN_A_FILE + row number

_BATCH = 1 << 18  # characters that are encoded at once
_FIELDS = "messages", "prompt", "completion", "system", "tools", "chat_template_kwargs"
_MESSAGE_HINT = 'Each message must be an object such as {"role": "user", "content": "..."}.'


class _Rendered(NamedTuple):
    place: int  # its file and row, as one number
    where: str  # its file and row, in words for a message
    text: str
    spans: list[Span]  # the characters that count
    before: tuple[int, ...] = ()  # ids that go in front of the text
    after: tuple[int, ...] = ()  # ids that follow the text, and count


def first_row(files: list[Path], encoding: str, field: str) -> dict[str, Any]:
    """The first row of these files without its null fields. It is empty if there is none."""
    for file in filter(has_rows, files):
        rows = read_rows(file, encoding, [field, *_FIELDS], lambda _: None)
        with suppress(UsageError), closing(rows):  # a file that is bad is refused when it is read
            for _, row in rows:
                return {name: value for name, value in row.items() if value is not None}
    return {}


def is_conversation(row: dict[str, Any], field: str) -> bool:
    """Whether a row is chat data. One with a string in `field` is text, whatever else it has."""
    if field in row:
        return _is_messages(row[field])
    return field == "text" and any(name in row for name in ("messages", "prompt", "completion"))


class ConversationReader:
    """Tokenizes rows of chat data, and records the characters and fields that were left out."""

    def __init__(self, tokenizer: Tokenizer, field: str, today: date | None) -> None:
        self.tokenizer, self.field, self.today = tokenizer, field, today
        self.dropped = Counter[str]()  # the characters that got no token
        self.unused: dict[str, str] = {}  # a warning for each field that was left out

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
            for number, row in read_rows(file, encoding, [self.field, *_FIELDS], advance):
                place, where = index * ROWS_IN_A_FILE + number, place_of(file, number)
                rendered = self._render(row, place, where)
                if len(rendered.text) > LONGEST_CONVERSATION:
                    raise UsageError(
                        f"{where} is past the limit of {LONGEST_CONVERSATION:,} characters for a "
                        "conversation. Take it out."
                    )
                require_whole_characters(rendered.text, where)
                self.dropped.update(self.tokenizer.dropped(rendered.text))
                yield rendered

    def _render(self, row: dict[str, Any], place: int, where: str) -> _Rendered:
        row = {name: value for name, value in row.items() if value is not None}
        conversation = _conversation(row, self.field, where)
        self._note_unused(row, conversation, where)
        if has_template(self.tokenizer):
            try:
                return _Rendered(place, where, *self._template.turns(conversation))
            except TemplateProblem as problem:
                raise UsageError(f"{where} {problem}") from problem
        prompt, completion = row.get("prompt"), row.get("completion")
        has_messages = _messages_field(row, self.field) in row
        if has_messages or not (isinstance(prompt, str) and isinstance(completion, str)):
            raise UsageError(
                f"{where} holds messages, but the tokenizer has no chat template.\n"
                "Use the tokenizer of an instruction-tuned model, or put a chat_template.jinja in "
                "the tokenizer's folder."
            )
        tokenizer, text = self.tokenizer, prompt + completion
        if tokenizer.end is None and not completion.endswith("\n"):
            text += "\n"
        before = () if tokenizer.has_start(text) else tokenizer.start
        end = None if tokenizer.has_end_between(completion, "") else tokenizer.end
        after = () if end is None else (end,)
        return _Rendered(place, where, text, [(len(prompt), len(text))], before, after)

    def _note_unused(self, row: dict[str, Any], conversation: Conversation, where: str) -> None:
        """Prepare a warning for each meaningful field that the model won't see."""
        if row.get("system"):
            self.unused.setdefault(
                "system",
                f'The field "system" is left out, first at {where}. Give a system prompt as the '
                'first of "messages", with the role "system".',
            )
        has_calls = any(message.get("tool_calls") for message in conversation.messages)
        for name, is_given in ("tools", "tools" in conversation.options), ("tool_calls", has_calls):
            if is_given and not template_mentions(self.tokenizer, name):
                self.unused.setdefault(
                    name,
                    f'The field "{name}" is left out, first at {where}, since the tokenizer has '
                    "no chat template that uses it.",
                )

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.today)


def _messages_field(row: dict[str, Any], field: str) -> str:
    """`data.field`, unless that was left at its default and the row has no messages there."""
    return field if field != "text" or _is_messages(row.get(field)) else "messages"


def _conversation(row: dict[str, Any], field: str, where: str) -> Conversation:
    name = _messages_field(row, field)
    if name in row:
        messages, first = _messages(row[name], name, where), 0
    elif field == "text" and "prompt" in row and "completion" in row:
        prompt, completion = (
            [{"role": role, "content": row[key]}]
            if isinstance(row[key], str)
            else _messages(row[key], key, where)
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        )
        messages, first = prompt + completion, len(prompt)
    else:
        wanted = f'"{name}"' + ', nor both a "prompt" and a "completion"' * (field == "text")
        raise UsageError(
            f"{where} has no {wanted}, only {first_keys(row)}. Every row of chat data must be a "
            "conversation. Keep text in files of its own, and mix the two with data.path=[a,b]."
        )
    counted = [
        number
        for number, message in enumerate(messages)
        if number >= first and message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not counted:
        raise UsageError(f"{where} has no message of the assistant's to learn from.")
    options = row.get("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise UsageError(
            f'{where} has {json_excerpt(options)} as its "chat_template_kwargs", which must be '
            "an object."
        )
    options = options | ({"tools": _tools(row["tools"], where)} if row.get("tools") else {})
    return Conversation(messages, counted, options)


def _messages(value: Any, name: str, where: str) -> list[Message]:
    if not (isinstance(value, list) and value):
        kinds = "a string, or a list" if name in ("prompt", "completion") else "a list"
        raise UsageError(
            f'{where} has {json_excerpt(value)} as its "{name}", which must be {kinds} of one '
            f"or more messages. {_MESSAGE_HINT}"
        )
    messages = []
    for number, message in enumerate(value, start=1):
        which = f'{where}: message {number} of "{name}"'
        if not isinstance(message, dict):
            raise UsageError(f"{which} is {json_excerpt(message)}. {_MESSAGE_HINT}")
        # Data sets that were once tables give each message every key that another has, as null.
        message = {key: x for key, x in message.items() if x is not None or key == "content"}
        if "role" not in message:
            raise UsageError(f'{which} has no "role", only {first_keys(message)}. {_MESSAGE_HINT}')
        if (role := message["role"]) not in ROLES:
            raise UsageError(f"{which} has the role {json_excerpt(role)}. Use {', '.join(ROLES)}.")
        content = message.get("content")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            got = f"{json_excerpt(content)} as its" if "content" in message else "no"
            raise UsageError(f'{which} has {got} "content", which must be a string.')
        if message.get("weight", 1) not in (0, 1):
            raise UsageError(
                f'{which} has the "weight" {json_excerpt(message["weight"])}. Use 0 or 1.'
            )
        messages.append({"content": None} | message if content is None else message)
    return messages


def _tools(value: Any, where: str) -> list[Any]:
    """A row's tools. Data sets often store them as a JSON string, as their schemas differ."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise UsageError(
            f'{where} has {json_excerpt(value)} as its "tools". Use a list of objects.'
        )
    return value


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
