"""Reads chat rows as release 0.2.0 did, so that its runs resume exactly.

It gave a row to the template as it was, and checked nothing. The run's fingerprint then shows
whether these are its tokens. Nothing here applies to a new run.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from orthotrain import Tokenizer, UsageError
from orthotrain_transformers.chat.conversations import ChatSource
from orthotrain_transformers.chat.messages import (
    Conversation,
    Message,
    Row,
    decoded,
    is_conversation,
)
from orthotrain_transformers.chat.templates import Template
from orthotrain_transformers.chat.turns import Rendering


class _Template020(Template):
    _cuts_reasoning = _needs_parts = False
    _within_a_turn = ""

    def fitted(self, conversation: Conversation) -> Conversation:
        return conversation

    @cached_property
    def ends(self) -> list[str]:
        last, earlier = map(self._added_tokens_in, self._closings)
        return last[:1] + [one for one in earlier[:1] if self._closings[1].strip().startswith(one)]


class _Rendering020(Rendering):
    def _texts(self, number: int) -> Iterator[tuple[str, str]]:
        yield from ()

    def _require_whole(self) -> None:
        pass


class ChatSource020(ChatSource):
    template, rendering = _Template020, _Rendering020

    @staticmethod
    def takes(row: Row, field: str | None) -> bool:
        return is_conversation(row, field or "text")  # a row's `text` came first

    def cache_key(self, tokenizer: Tokenizer) -> list[Any]:
        """The release's own entry while it lasts, since a few rows can't be read as they were."""
        return ["conversations", tokenizer.settings()]

    def _conversation(self, row: Row, where: str) -> Conversation:
        name = self.field or "text"
        name = "messages" if name == "text" and not isinstance(row.get(name), list) else name
        try:
            asked: list[Message] = []
            answered = row.get(name)
            if answered is None:
                asked, answered = (
                    [{"role": role, "content": row[key]}] if isinstance(row[key], str) else row[key]
                    for key, role in (("prompt", "user"), ("completion", "assistant"))
                )
            messages = [{k: x for k, x in m.items() if x is not None} for m in asked + answered]
            counted = [
                number
                for number, one in enumerate(messages)
                if one["role"] == "assistant" and one.get("weight", 1) and number >= len(asked)
            ]
            options = dict(row.get("chat_template_kwargs") or {})
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{where} is not a row that this run was trained on.") from error
        options |= {"tools": decoded(row["tools"])} if row.get("tools") else {}
        return Conversation(messages, counted, options, is_completion=len(asked + answered) == 2)
