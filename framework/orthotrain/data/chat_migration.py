"""Reads chat rows as release 0.2.0 did, so that its runs resume exactly.

It gave a row to the template as it was, and checked nothing. The run's fingerprint then shows
whether these are its tokens. Nothing here applies to a new run.
"""

from collections.abc import Iterator
from functools import cached_property

from orthotrain.data.conversations import ConversationReader
from orthotrain.data.formats import Row
from orthotrain.data.messages import Conversation, Message, decoded
from orthotrain.data.templates import ChatTemplate
from orthotrain.data.turns import Rendering
from orthotrain.errors import UsageError


class _Template020(ChatTemplate):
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


class ConversationReader020(ConversationReader):
    template, rendering = _Template020, _Rendering020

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
