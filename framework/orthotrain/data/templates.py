"""Renders a conversation with a tokenizer's chat template, and finds the assistant's turns in it.

Few templates say where those turns are, and many rewrite them: they trim the content, drop earlier
reasoning, or move the system prompt. So a conversation is rendered a second time with a mark at the
end of each message's content, which shows where that content went. A turn runs from the end of the
prompt that asks for it, through the end-of-turn token that follows its mark.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from orthotrain.errors import UsageError, one_line
from orthotrain.extras import import_extra
from orthotrain.tokenizer import Span, Tokenizer

Message = dict[str, Any]

# A message's number between private-use characters, which filters such as `trim` leave alone.
_MARK = "\ue000\uf8fe{}\ue001"
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    counted: list[int]  # the numbers of the assistant's messages that count in the loss
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`


class TemplateProblem(UsageError):
    """Its message lacks a subject. The caller puts one in front, such as "a.jsonl, line 3"."""


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.settings().get("chat_template"))


def template_mentions(tokenizer: Tokenizer, name: str) -> bool:
    """Whether `name` appears anywhere in the text of the chat template."""
    return name in str(tokenizer.settings().get("chat_template"))


class ChatTemplate:
    """A tokenizer's chat template. With `today`, it prints that date and not the clock's."""

    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        transformers = import_extra("transformers", "A chat template")
        library = import_extra("tokenizers", "A chat template")
        inner = library.Tokenizer.from_str(json.dumps(tokenizer.definition()))
        settings = dict(tokenizer.settings())
        self._renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)
        if today:
            clock, own = _fixed_date_macro(today), self._renderer.chat_template
            named = isinstance(own, dict)
            self._renderer.chat_template = (
                {n: clock + own[n] for n in own} if named else clock + own
            )
        self._tokenizer = tokenizer
        self._prompts: dict[str, str] = {}  # the last generation prompt, by the role before it

    def render(
        self,
        messages: list[Message],
        options: dict[str, Any] | None = None,
        *,
        prompt: bool = False,
    ) -> str:
        """The text that `apply_chat_template` gives. With `prompt`, it asks for the next turn."""
        if self._tokenizer.settings().get("sanitize_control_tokens") and (
            spelled := self._added_tokens_in(str([messages, options]))
        ):
            raise TemplateProblem(
                f"spells out {spelled[0]}, which this tokenizer's sanitize_control_tokens would "
                "encode as plain text. orthotrain can't do that, so take it out."
            )
        try:
            text: str = self._renderer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **(options or {})
            )
        except Exception as error:  # a template is a program, and can fail in any way
            cause = one_line(error).rstrip(".")
            raise TemplateProblem(f"is refused by the chat template: {cause}.") from error
        return text

    def turns(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The conversation's text, and the characters of each turn that counts."""
        text = self.render(conversation.messages, conversation.options)
        if mark := _ANY_MARK.search(text):
            raise TemplateProblem(f"holds {mark[0][:9]!a}, which orthotrain keeps for its own use.")
        marked, ends = self._mark_messages(conversation, text)
        spans = []
        for number in conversation.counted:
            if number not in ends and self._leaves_out(conversation, number, text):
                continue
            start = self._turn_start(marked, number, text, ends, conversation.options)
            after = max(start, ends.get(number, start))
            limit = min((end for n, end in ends.items() if n > number), default=len(text))
            rest = text[after:limit]
            spans.append(
                (start, after + self._turn_rest_length(marked, number, rest, conversation.options))
            )
        return text, spans

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an assistant's turn."""
        added = self._tokenizer.added_tokens()
        return sorted(
            {added[token] for end in self._turn_ends for token in self._added_tokens_in(end)}
        )

    def _mark_messages(
        self, conversation: Conversation, text: str
    ) -> tuple[list[Message], dict[int, int]]:
        """The messages with their marks, and where in `text` the content of each one ends."""
        messages, options = conversation.messages, conversation.options

        def attempt(numbers: Iterable[int]) -> tuple[list[Message], dict[int, int]] | None:
            marked = list(messages)
            for number in numbers:
                marked[number] = _with_mark(messages[number], number)
            plain, ends = _without_marks(self.render(marked, options))
            return (marked, ends) if plain == text else None

        # A mark can change what a template does, as when it tests whether the content is empty.
        every = range(len(messages))
        return attempt(every) or attempt(n for n in every if attempt([n])) or (messages, {})

    def _leaves_out(self, conversation: Conversation, number: int, text: str) -> bool:
        others = [one for n, one in enumerate(conversation.messages) if n != number]
        try:
            return self.render(others, conversation.options) == text
        except TemplateProblem:
            return False

    def _turn_start(
        self,
        marked: list[Message],
        number: int,
        text: str,
        ends: dict[int, int],
        options: dict[str, Any],
    ) -> int:
        """Where the model would start to write the message `number`, given those before it."""
        before = marked[:number]
        role = before[-1]["role"] if number - 1 in ends and not options else ""
        if (known := self._prompts.get(role)) and text.startswith(known, ends[number - 1]):
            return ends[number - 1] + len(known)

        def tail(rendered: str) -> tuple[int, str]:
            """What follows the last mark, and where in `text` that mark was."""
            marks = [one for one in _ANY_MARK.finditer(rendered) if int(one[1]) in ends]
            if not marks:
                return 0, _without_marks(rendered)[0]
            return ends[int(marks[-1][1])], _without_marks(rendered[marks[-1].end() :])[0]

        (position, with_prompt), without_prompt = (0, ""), ""
        if before:
            position, with_prompt = tail(self.render(before, options, prompt=True))
            without_prompt = tail(self.render(before, options))[1]
        before_prompt = with_prompt[: _common_prefix_length(with_prompt, without_prompt)]
        if (
            with_prompt == without_prompt
        ):  # the template has no prompt, so a turn starts with its content
            reply = _with_mark({"role": "assistant", "content": ""}, number)
            opening = self.render([*before, reply], options).partition(reply["content"])[0]
            with_prompt = max(with_prompt, tail(opening)[1].rstrip(" "), key=len)
        if not text.startswith(before_prompt.rstrip(), position):
            raise _cannot_follow(number, "starts")
        if role:
            self._prompts[role] = with_prompt
        # The prompt may end with text that the template drops from earlier turns, such as <think>.
        if (shared := _common_prefix_length(with_prompt, text[position:])) < len(with_prompt):
            words = re.match(
                r"(?s)(.*[\s>\]])?", with_prompt[:shared]
            )  # <tool> shares only "<t" with it
            shared = max(words.end() if words else 0, len(before_prompt.rstrip()))
        return min(position + shared, ends.get(number, len(text)))

    def _turn_rest_length(
        self, marked: list[Message], number: int, rest: str, options: dict[str, Any]
    ) -> int:
        """How much of `rest`, the text after message `number`'s content, is in its turn."""
        message, candidates = marked[number], list(self._turn_ends)
        if message.get("tool_calls"):  # such a turn may have an end of its own, as <|eom_id|>
            candidates += self._added_tokens_in(self.render(marked[: number + 1], options))[-1:]
        if found := [(rest.index(end), len(end)) for end in candidates if end in rest]:
            return sum(min(found))
        if message.get("tool_calls") or not _ANY_MARK.search(message.get("content") or ""):
            raise _cannot_follow(number, "ends")
        # The template has no end-of-turn token, so the turn ends after the line ends that follow.
        spaces = message["content"].rpartition(_MARK.format(number))[2]
        return max(_common_prefix_length(rest, x + self._closings[0]) for x in (spaces, ""))

    @cached_property
    def _closings(self) -> list[str]:
        """What follows an assistant's content in the last turn, and in a turn before the last."""
        user = {"role": "user", "content": "Hello"}
        reply = _with_mark({"role": "assistant", "content": "Hello"}, 0)
        probes = [user, reply], [user, reply, user, {"role": "assistant", "content": "Hello"}]
        return [self.render(probe).partition(_MARK.format(0))[2] for probe in probes]

    @cached_property
    def _turn_ends(self) -> list[str]:
        """The texts that end a turn: as a rule, one special token."""
        last, earlier = (closing.strip() for closing in self._closings)
        if not (tokens := self._added_tokens_in(last)):
            return [last] if last else []
        ends = ["".join(last.partition(tokens[0])[:2])]
        return ends + [one for one in self._added_tokens_in(earlier)[:1] if earlier.startswith(one)]

    def _added_tokens_in(self, text: str) -> list[str]:
        """The tokenizer's added tokens in `text`, in their order."""
        found: list[str] = self._any_added.findall(text)
        return found

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self._tokenizer.added_tokens()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _fixed_date_macro(today: date) -> str:
    """Jinja that replaces Transformers' `strftime_now`, which can't be passed as an argument."""
    values = {f"%{code}": today.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}
    values |= {"%-d": str(today.day), "%-m": str(today.month), "%F": today.isoformat()}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _with_mark(message: Message, number: int) -> Message:
    """The message with its mark, placed before trailing white space that a template may trim."""
    if not isinstance(content := message.get("content"), str):
        return message
    words = content.rstrip()
    return message | {"content": words + _MARK.format(number) + content[len(words) :]}


def _without_marks(text: str) -> tuple[str, dict[int, int]]:
    """The plain text, and the place in it of each message's mark."""
    pieces, ends, position = _ANY_MARK.split(text), {}, 0
    for plain, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(plain)
        ends[int(number)] = position
    return "".join(pieces[::2]), ends


def _common_prefix_length(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    differing = (n for n, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differing, min(len(one), len(other)))


def _cannot_follow(number: int, what: str) -> TemplateProblem:
    return TemplateProblem(
        f"is rewritten by the chat template so much that orthotrain can't tell where message "
        f"{number + 1} {what}. Give each of its turns a row of its own."
    )
