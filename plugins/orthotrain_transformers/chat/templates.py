"""A tokenizer's chat template: how it takes a conversation, and how it ends a turn.

Templates disagree on how a message is spelled, and print nothing for a spelling that they don't
know. So each is first tried on a few short conversations, the probes, to learn its ways.
"""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import chain, product
from typing import Any

from numpy.typing import NDArray

from orthotrain import ChatTemplate, Tokenizer, UsageError, import_extra
from orthotrain_transformers.chat.limits import PastLimit, limited
from orthotrain_transformers.chat.messages import (
    REASONING,
    Conversation,
    Message,
    decoded,
    function_of,
    strings,
)

LONGEST_CONVERSATION = 1 << 22  # characters
SECONDS, MEMORY = 5, 1 << 29  # of CPU time, and bytes, for a template to render one conversation
BREAK = Tokenizer.BREAK
THINK, END_THINK = "<think>", "</think>"

_HIDDEN_END_THINK = f"</{BREAK}think>"  # a template that cuts reasoning doesn't find this
_WORD = "zqprobe"  # no template prints it of its own accord
_USER = {"role": "user", "content": "zqquestion"}
_ANSWER = {"role": "assistant", "content": "zqanswer"}
_INLINE = {"role": "assistant", "content": f"{THINK}{_WORD}{END_THINK}zqanswer"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": "a", "description": "a", "parameters": _PARAMETERS}
_TOOLS: dict[str, Any] = {"tools": [{"type": "function", "function": _TOOL}]}
_CALL_ID = "abcdefghi"  # some templates insist on nine letters


class TemplateProblem(UsageError):
    """Its message lacks a subject. The caller puts one in front, such as "a.jsonl, line 3"."""


class RefusedByTemplate(TemplateProblem):
    """The template itself raised an error."""


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.settings().get("chat_template"))


def template_mentions(tokenizer: Tokenizer, name: str) -> bool:
    """Whether `name` appears anywhere in the text of the chat template."""
    return name in str(tokenizer.settings().get("chat_template"))


class Template(ChatTemplate):
    """A tokenizer's chat template. With `today`, it prints that date and not the clock's."""

    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        transformers = import_extra("transformers", "A chat template")
        library = import_extra("tokenizers", "A chat template")
        inner = library.Tokenizer(library.models.WordLevel())  # rendering needs no vocabulary
        settings = dict(tokenizer.settings())
        self._renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)
        if today:
            clock, own = _fixed_date_macro(today), self._renderer.chat_template
            named = isinstance(own, dict)
            self._renderer.chat_template = (
                {n: clock + own[n] for n in own} if named else clock + own
            )
        self._tokenizer = tokenizer
        arguments = inspect.signature(self._renderer.apply_chat_template).parameters
        self._reserved = set(arguments) - {"tools", "documents"}

    def render(
        self,
        messages: list[Message],
        options: dict[str, Any] | None = None,
        *,
        prompt: bool = False,
    ) -> str:
        """The text that `apply_chat_template` gives. With `prompt`, it asks for the next turn."""
        last = messages[-1]
        if (
            last["role"] == "assistant"
            and END_THINK in last.get("content", "")
            and self._cuts_reasoning
        ):
            messages = [*messages[:-1], _with_hidden_reasoning(last)]
        text = self._apply(_as_parts(messages) if self._needs_parts else messages, options, prompt)
        return text.replace(_HIDDEN_END_THINK, END_THINK)

    def fitted(self, conversation: Conversation) -> Conversation:
        """The conversation as this template takes it, with its typed control tokens kept text."""
        *earlier, last = conversation.messages
        messages = [*(self._respelled(one, False) for one in earlier), self._respelled(last, True)]
        counted, options = conversation.counted, conversation.options
        if reserved := self._reserved.intersection(options):
            raise TemplateProblem(
                f'has "{min(reserved)}" in its "chat_template_kwargs", which is a setting of '
                "Transformers and not of the template. Take it out."
            )
        users = [number for number, one in enumerate(messages) if one["role"] == "user"]
        if messages[0]["role"] == "system" and users and self._moves_system_prompt:
            messages[users[-1]] = _with_system_prompt(messages[users[-1]], messages[0])
            messages, counted = messages[1:], [number - 1 for number in counted]
        fitted = replace(conversation, messages=messages, counted=counted)

        typed = "\n".join(strings([messages, options], keys=True))
        if BREAK in typed:
            raise TemplateProblem(f"holds {BREAK!a}, which orthotrain keeps for its own use.")
        if not (token := self._any_control.search(typed)):
            return fitted
        messages, options, beside = _map_strings([messages, options, fitted.beside], self._broken)
        plain = self.render(fitted.messages, fitted.options)
        if self.render(messages, options).replace(BREAK, "") != plain:
            raise cannot_stay_text(token[0])
        return replace(fitted, messages=messages, options=options, beside=beside)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        try:
            return self._prompt_ids(messages)
        except TemplateProblem as problem:
            raise UsageError(f"The conversation {problem}") from problem

    def _prompt_ids(self, messages: list[Message]) -> list[int]:
        fitted = self.fitted(Conversation(messages, []))
        text = self.render(fitted.messages, prompt=True)
        if len(messages) > 1 and text == self.render(messages[-1:], prompt=True):
            raise TemplateProblem("would lose its system prompt, which the template leaves out.")
        ((ids, _),) = self._tokenizer.encode_spans([text], [[]])
        if token := self.revived_token(text, ids):
            raise cannot_stay_text(token)
        return [int(one) for one in ids]

    def revived_token(self, text: str, ids: NDArray[Any]) -> str | None:
        """A control token that is broken up in `text`, and that its `ids` have all the same."""
        added, intact = self._tokenizer.added_tokens(), Counter(self._any_control.findall(text))
        typed = Counter(self._any_control.findall(text.replace(BREAK, ""))) - intact
        return next((one for one in typed if (ids == added[one]).sum() > intact[one]), None)

    def _apply(self, messages: list[Message], options: dict[str, Any] | None, prompt: bool) -> str:
        try:
            with limited(SECONDS, MEMORY):
                text: str = self._renderer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, **(options or {})
                )
        except (PastLimit, MemoryError):
            raise TemplateProblem(
                f"takes the chat template past its limit of {SECONDS} seconds or {MEMORY >> 20} "
                "MiB. Look for a loop in the template that doesn't end."
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].rstrip(".")
            raise RefusedByTemplate(f"is refused by the chat template: {cause}.") from error
        require_short(text)
        return text

    def _probe(self, *messages: Message, prompt: bool = False, **options: Any) -> str:
        """The text of a short conversation. It is empty if the template refuses that."""
        given = _as_parts([*messages]) if self._needs_parts else [*messages]
        return self._attempt(given, options, prompt)

    def _attempt(
        self, messages: list[Message], options: dict[str, Any] | None = None, prompt: bool = False
    ) -> str:
        try:
            return self._apply(messages, options, prompt)
        except RefusedByTemplate:
            return ""

    # How it takes a message

    def _respelled(self, message: Message, is_last: bool) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if thought := next(filter(None, map(message.get, REASONING)), None):
            if not (self._needs_inline_reasoning and (is_last or self._keeps_earlier_reasoning)):
                message = dict.fromkeys(REASONING, thought) | message
            elif END_THINK not in (content := message.get("content", "")):
                message = {key: x for key, x in message.items() if x != thought or key == "role"}
                message["content"] = f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n{content}"
        if "tool_calls" not in message:
            return message if "content" in message else message | {"content": ""}
        return _with_calls_spelled(message, *self._call_spelling)

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of models that also see images may take content only as a list of parts."""
        plain, parted = (self._attempt(one, prompt=True) for one in ([_USER], _as_parts([_USER])))
        is_printed_raw = str(_as_parts([_USER])[0]["content"]) in parted
        return _USER["content"] not in plain and _USER["content"] in parted and not is_printed_raw

    @cached_property
    def _knows_developer(self) -> bool:
        return _WORD in self._probe({"role": "developer", "content": _WORD}, _USER, _ANSWER)

    @cached_property
    def _moves_system_prompt(self) -> bool:
        """Whether it puts a system prompt in the user's message, and only until that's answered."""
        system = {"role": "system", "content": _WORD}
        asked = self._probe(system, _USER, prompt=True)
        is_moved = asked == self._probe(_with_system_prompt(_USER, system), prompt=True)
        return is_moved and _WORD in asked and _WORD not in self._probe(system, _USER, _ANSWER)

    @cached_property
    def _cuts_reasoning(self) -> bool:
        """Whether it cuts a last turn's <think> block, which its model nonetheless has to write."""
        is_cut = _WORD not in self._probe(_USER, _INLINE)
        return is_cut and self._prints_one_block(_with_hidden_reasoning(_INLINE))

    @cached_property
    def _needs_inline_reasoning(self) -> bool:
        """Whether it has no key for reasoning, so that this goes in the content."""
        source = str(self._tokenizer.settings()["chat_template"])
        has_key = re.search(rf"""[."']({"|".join(REASONING)})\b""", source)
        return not has_key and (self._cuts_reasoning or self._prints_one_block(_INLINE))

    @cached_property
    def _keeps_earlier_reasoning(self) -> bool:
        return _WORD in self._probe(_USER, _INLINE, _USER, _ANSWER)

    def _prints_one_block(self, answer: Message) -> bool:
        turn = self._probe(_USER, answer).partition(_USER["content"])[2].replace(BREAK, "")
        return _WORD in turn and turn.count(THINK) == turn.count(END_THINK) == 1

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be a string of JSON, and whether it needs a content."""

        def merit(spelling: tuple[bool, bool]) -> tuple[bool, bool]:
            text = self._probe(_USER, _with_calls_spelled(_calling(1), *spelling), **_TOOLS)
            is_json = f"{_WORD}value" in text and str({"a": f"{_WORD}value"}) not in text
            return is_json, any(end in text.rpartition(_WORD)[2] for end in self.ends)

        return max(product((False, True), (False, True)), key=merit)

    # How it ends a turn

    def stop_ids(self) -> list[int]:
        added = self._tokenizer.added_tokens()
        try:
            return sorted({added[token] for token in self.stops(with_calls=True)})
        except TemplateProblem:  # it renders no answer, so no chat data passes it
            return []

    def stops(self, *, with_calls: bool) -> list[str]:
        """The stop tokens that may end an answer, or else a turn that calls a tool."""
        return self._answer_stops + self._call_stops if with_calls else self._answer_stops

    @cached_property
    def ends(self) -> list[str]:
        """The token that ends the last answer, and then any other that ends earlier ones."""
        last, earlier = map(self._added_tokens_in, self._closings)
        if not last:
            return earlier[:1]
        # Of several tokens, the stop is the tokenizer's own end token if every turn has that, and
        # otherwise the first that doesn't also stand within a turn.
        added, inner = self._tokenizer.added_tokens(), self._within_a_turn
        own = [one for one in last if added[one] == self._tokenizer.end and one in earlier]
        end = next(chain(own, (one for one in last if one not in inner), last))
        is_other = end not in earlier and self._closings[1].lstrip().startswith(tuple(earlier[:1]))
        return [end, earlier[0]] if is_other else [end]

    def lacking_end(self, message: Message) -> str:
        """What a last message lacks, if only the token that opens the next one ends a turn."""
        last, earlier = self._closings
        if self._added_tokens_in(last):
            return ""
        if "tool_calls" in message:
            return "".join(self._call_stops)
        token = self._any_added.search(rest := earlier.removeprefix(last))
        return rest[: token.end()] if token else ""

    @cached_property
    def _answer_stops(self) -> list[str]:
        return self.ends[:1] + [end for end in self.ends[1:] if end not in self._within_a_turn]

    @cached_property
    def _within_a_turn(self) -> str:
        """What stands between reasoning and its answer. A model that stopped there gives none."""
        text = self._probe(_USER, _ANSWER | dict.fromkeys(REASONING, _WORD))
        return text.partition(_WORD)[2].partition(_ANSWER["content"])[0]

    @cached_property
    def _call_stops(self) -> list[str]:
        """A turn that calls a tool may have an end of its own, as Llama 3.1's <|eom_id|>."""
        one, two = (_with_calls_spelled(_calling(n), *self._call_spelling) for n in (1, 2))
        if not self._added_tokens_in(self._closings[0]):
            result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "a"}
            alone, answered = (self._probe(_USER, one, *x, **_TOOLS) for x in ((), (result,)))
            return self._added_tokens_in(answered[shared_length(alone, answered) :])[:1]
        found = []
        for options in _TOOLS, _TOOLS | {"builtin_tools": ["a"]}:
            text = self._probe(_USER, two, **options) or self._probe(_USER, one, **options)
            tokens = self._added_tokens_in(text.rpartition(_WORD)[2]) if _WORD in text else []
            if set(tokens).isdisjoint(self._answer_stops):
                found += tokens[-1:]
        return found

    @cached_property
    def _closings(self) -> list[str]:
        """What follows an answer in the last turn, and in an earlier one up to the next message."""
        texts = (self.render([_USER, _ANSWER] * turns) for turns in (1, 2))
        return [x.partition(_ANSWER["content"])[2].partition(_USER["content"])[0] for x in texts]

    # Its tokens

    def _added_tokens_in(self, text: str) -> list[str]:
        """The tokenizer's added tokens in `text`, in their order."""
        found: list[str] = self._any_added.findall(text)
        return found

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return _any_of(set(self._tokenizer.added_tokens()))

    @cached_property
    def _any_control(self) -> re.Pattern[str]:
        """The special tokens, and the other added ones that open and close a message."""
        text = self._probe(_USER, _ANSWER, _USER, _ANSWER).partition(_USER["content"])[2]
        tokens = {*self._tokenizer.special_tokens(), *self._added_tokens_in(text)}
        return _any_of(tokens - {THINK, END_THINK})

    def _broken(self, text: str) -> str:
        return self._any_control.sub(lambda token: token[0][0] + BREAK + token[0][1:], text)


def require_short(text: str) -> None:
    if len(text) > LONGEST_CONVERSATION:
        raise TemplateProblem(
            f"is past the limit of {LONGEST_CONVERSATION:,} characters for a conversation, with "
            "all that a template adds. Take it out."
        )


def cannot_stay_text(token: str) -> TemplateProblem:
    return TemplateProblem(
        f"spells out the control token {token}, which this tokenizer and template can't keep as "
        "plain text. Take it out."
    )


def shared_length(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    differing = (n for n, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differing, min(len(one), len(other)))


def _fixed_date_macro(today: date) -> str:
    """Jinja that replaces Transformers' `strftime_now`, which can't be passed as an argument."""
    values = {f"%{code}": today.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}
    values |= {"%-d": str(today.day), "%-m": str(today.month), "%F": today.isoformat()}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _as_parts(messages: list[Message]) -> list[Message]:
    return [x | {"content": [{"type": "text", "text": x.get("content", "")}]} for x in messages]


def _with_system_prompt(user: Message, system: Message) -> Message:
    return user | {"content": f"{system['content']}\n\n{user['content']}"}


def _with_hidden_reasoning(message: Message) -> Message:
    return message | {"content": message["content"].replace(END_THINK, _HIDDEN_END_THINK)}


def _with_calls_spelled(message: Message, as_json: bool, needs_content: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = dict(function_of(call))
        if isinstance(arguments := function.get("arguments"), str) and not as_json:
            function["arguments"] = decoded(arguments.strip() or "{}")
        elif isinstance(arguments, dict) and as_json:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(function if function_of(call) is call else call | {"function": function})
    return ({"content": ""} if needs_content else {}) | message | {"tool_calls": calls}


def _calling(count: int) -> Message:
    """A probe with this many calls, each in both the wrapped and the bare form."""
    function = {"name": _WORD, "arguments": {"a": f"{_WORD}value"}}
    call = {"id": _CALL_ID, "type": "function", "function": function, **function}
    return {"role": "assistant", "tool_calls": [call] * count}


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(x, change) for key, x in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
