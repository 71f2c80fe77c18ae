"""Reads chat rows as release 0.2.0 did, so that its runs resume exactly.

It gave a row to the template as it was, and checked nothing. The run's fingerprint then shows
whether these are its tokens. Nothing here applies to a new run.
"""

from orthotrain import DataFiles, UsageError
from orthotrain_transformers.chat.conversations import ChatSource
from orthotrain_transformers.chat.messages import (
    Conversation,
    Message,
    Row,
    decoded,
    is_conversation,
)
from orthotrain_transformers.chat.templates import Template, TemplateProblem, shared_length
from orthotrain_transformers.chat.turns import Rendering


class _Template020(Template):
    _cuts_reasoning = _needs_parts = False
    _within_a_turn = ""

    def fitted(self, conversation: Conversation) -> Conversation:
        return conversation

    def lacking_end(self, message: Message) -> str:
        return ""

    def rest_of_turn(self, rest: str, spaces: str, calling: str) -> int:
        """How much of the `rest` after a content counts. It need hold no stop token.

        `spaces` end the content, and `calling` is the text through this turn if that calls a tool.
        """
        last, earlier = (closing.strip() for closing in self._closings)
        ends = [last] if last else []
        if tokens := self._added_tokens_in(last):
            ends = ["".join(last.partition(tokens[0])[:2])]
            ends += [one for one in self._added_tokens_in(earlier)[:1] if earlier.startswith(one)]
        ends += self._added_tokens_in(calling)[-1:]
        if found := [(rest.index(end), len(end)) for end in ends if end in rest]:
            return sum(min(found))
        return max(shared_length(rest, x + self._closings[0]) for x in (spaces, ""))


class _Rendering020(Rendering):
    _template: _Template020

    def _add_turn(self, number: int) -> None:
        template, message = self._template, self._messages[number]
        if number not in self._ends and self._is_left_out(number):
            return
        start = self._turn_start(number)
        after = max(start, self._ends.get(number, start))
        content, calling = message.get("content", ""), ""
        if message.get("tool_calls"):
            calling = template.render(self._marked[: number + 1], self._options)
        rest, spaces = self.text[after : self._ceilings[number]], content[len(content.rstrip()) :]
        self.spans.append((start, after + template.rest_of_turn(rest, spaces, calling)))

    def _is_left_out(self, number: int) -> bool:
        others = self._messages[:number] + self._messages[number + 1 :]
        try:
            return self._template.render(others, self._options) == self.text
        except TemplateProblem:
            return False

    def _require_whole(self) -> None:
        pass


class ChatSource020(ChatSource):
    template, rendering = _Template020, _Rendering020

    @staticmethod
    def takes(row: Row, files: DataFiles) -> bool:
        return is_conversation(row, files.field or "text")  # a row's `text` came first

    def _stop_of_text(self, files: DataFiles) -> list[int]:
        return []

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
