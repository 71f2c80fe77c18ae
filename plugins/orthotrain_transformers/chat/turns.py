"""Finds the assistant's turns in a template's text, and checks that the text lacks nothing.

Few templates say where those turns are, and many rewrite them: they trim the content, drop earlier
reasoning, or move the system prompt. So a conversation is rendered a second time with a mark at the
end of each message's content, which shows where that content went. A turn runs from the end of the
prompt that asks for it, through the stop token that follows its mark.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from orthotrain_transformers.chat.messages import (
    REASONING,
    Conversation,
    Message,
    decoded,
    function_of,
    left_beside,
    other_keys,
    prose,
    strings,
)
from orthotrain_transformers.chat.templates import (
    END_THINK,
    THINK,
    RefusedByTemplate,
    Template,
    TemplateProblem,
    shared_length,
)
from orthotrain_transformers.huggingface.tokenizer import Span

# A message's number between private-use characters, which filters such as `trim` leave alone.
_MARK = "\ue000\uf8fe{}\ue001"
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))
_SYSTEM_ROLES = "system", "developer"
_TRIED_SINGLY = 32  # messages; each such trial renders the whole conversation


class Prompt(NamedTuple):
    """What follows a message's content, if the template is asked for an answer to it."""

    text: str
    closing: str  # the start of `text`, which closes that message
    fits: set[int]  # how many characters of `text` the turns that it was rendered for began with


# By the message's role and its trailing white space, which follows the mark and so opens a prompt.
Prompts = dict[tuple[str, str], Prompt]


class Rendering:
    """A conversation's `text`, and the `spans` of it that count. It is whole, or is refused.

    `prompts` remembers those that were rendered, and may be shared by conversations.
    """

    def __init__(self, template: Template, conversation: Conversation, prompts: Prompts) -> None:
        self._template, self._conversation = template, template.fitted(conversation)
        self._messages, self._options = self._conversation.messages, self._conversation.options
        self._prompts = {} if self._options else prompts  # an option may change them
        self.text = template.render(self._messages, self._options)
        if mark := _ANY_MARK.search(self.text):
            raise TemplateProblem(f"holds {mark[0][:9]!a}, which orthotrain keeps for its own use.")
        self._marked, self._ends = self._mark_messages()
        if len(self._messages) - 1 in self._conversation.counted:
            self.text += template.lacking_end(self._messages[-1])
        self._floors, self._ceilings = self._bounds()

        answers = [n for n, one in enumerate(self._messages) if one["role"] == "assistant"]
        self._last_answer = answers[-1] if answers else None
        self._require_whole()
        self.spans: list[Span] = []
        self.stops = 0  # how many of the spans end with a stop token
        for number in self._conversation.counted:
            self._add_turn(number)

    def _mark_messages(self) -> tuple[list[Message], dict[int, int]]:
        """The messages with their marks, and where in `text` the content of each one ends."""
        messages = self._messages

        def attempt(numbers: Iterable[int]) -> tuple[list[Message], dict[int, int]] | None:
            marked = list(messages)
            for number in numbers:
                marked[number] = _with_mark(messages[number], number)
            try:
                plain, ends = _without_marks(self._template.render(marked, self._options))
            except RefusedByTemplate:
                return None
            return (marked, ends) if plain == self.text else None

        if found := attempt(range(len(messages))):
            return found
        # A mark can change what a template does, as when it tests whether the content is empty.
        kinds, harmless = defaultdict(list), []
        for number, one in enumerate(messages):
            kinds[one["role"], bool(_answer_of(one).strip()), "tool_calls" in one].append(number)
        for numbers in kinds.values():
            if attempt(numbers):
                harmless += numbers
            elif 1 < len(numbers) <= _TRIED_SINGLY:
                harmless += [number for number in numbers if attempt([number])]
        return attempt(harmless) or (messages, {})

    def _bounds(self) -> tuple[list[int], list[int]]:
        """For each message, the place of the last mark before it, and of the first after it."""
        floors, places = [0], []
        for number, message in enumerate(self._messages):
            place = self._ends.get(number)
            if place is None or (place < floors[-1] and message["role"] in _SYSTEM_ROLES):
                place = None  # a template may gather the system prompts at the top
            floors.append(floors[-1] if place is None else place)
            places.append(len(self.text) if place is None else place)
        return floors, list(accumulate(reversed(places), min, initial=len(self.text)))[-2::-1]

    # Where the turns are

    def _add_turn(self, number: int) -> None:
        start = self._turn_start(number)
        after = max(start, self._ends.get(number, start))
        stops = self._template.stops(with_calls="tool_calls" in self._messages[number])
        ends = stops if "tool_calls" in self._messages[number] else self._template.ends
        if not ends:
            raise TemplateProblem(
                "gets no token from the chat template that ends the assistant's turn, so the "
                "tuned model would never stop. End each turn of the template with one of the "
                "tokenizer's special tokens, such as {{ eos_token }}."
            )
        rest = self.text[after : self._ceilings[number]]
        if not (found := [(rest.index(end), end) for end in ends if end in rest]):
            raise TemplateProblem(
                f"gets no stop token ({' or '.join(sorted(set(stops)))}) from the chat template "
                f"after {self._name(number)}, so the tuned model wouldn't stop there. Give each "
                "of its turns a row of its own, or use another template."
            )
        place, end = min(found)
        # An end that is no stop doesn't count, or the model would learn to run on past its turn.
        span = start, after + place + len(end) * (end in stops)
        if not _holds(self.text[slice(*span)], [x for _, x in self._texts(number)]):
            raise self._cannot_follow(number, "starts or ends")
        self.spans.append(span)
        self.stops += end in stops

    def _turn_start(self, number: int) -> int:
        """Where the model would start to write the message `number`, given those before it."""
        asking = self._messages[number - 1] if number - 1 in self._ends else {}
        content = asking.get("content", "")
        key = asking.get("role", ""), content[len(content.rstrip()) :]
        position, prompt = self._ends.get(number - 1, 0), self._prompts.get(key)
        if not (prompt and self._shared(prompt.text, position) in prompt.fits):
            known, (position, prompt) = prompt, self._prompt_for(number)
            prompt = known if known and known[:2] == prompt[:2] else prompt
        if not self.text.startswith(prompt.closing.rstrip(), position):
            raise self._cannot_follow(number, "starts")
        prompt.fits.add(shared := self._shared(prompt.text, position))
        if asking:
            self._prompts[key] = prompt
        # The prompt may end with text that the template drops from earlier turns, such as <think>.
        if shared < len(prompt.text):
            words = re.match(r"(?s)(.*[\s>\]])?", prompt.text[:shared])  # <tool> shares "<t"
            shared = max(words.end() if words else 0, len(prompt.closing.rstrip()))
        return min(position + shared, self._ends.get(number, len(self.text)))

    def _prompt_for(self, number: int) -> tuple[int, Prompt]:
        """The place in `text` of the last mark before the message, and the prompt after that."""
        before, render, ends = self._marked[:number], self._template.render, self._ends

        def tail(rendered: str) -> tuple[int, str]:
            marks = [one for one in _ANY_MARK.finditer(rendered) if int(one[1]) in ends]
            if not marks:
                return 0, _without_marks(rendered)[0]
            return ends[int(marks[-1][1])], _without_marks(rendered[marks[-1].end() :])[0]

        (position, asked), unasked = (0, ""), ""
        if before:
            position, asked = tail(render(before, self._options, prompt=True))
            unasked = tail(render(before, self._options))[1]
        closing = asked[: shared_length(asked, unasked)]
        if asked == unasked:  # the template has no prompt, so a turn starts with its content
            reply = _with_mark({"role": "assistant", "content": ""}, number)
            opening = render([*before, reply], self._options).partition(reply["content"])[0]
            asked = max(asked, tail(opening)[1].rstrip(" "), key=len)
        return position, Prompt(asked, closing, {len(asked)})

    def _shared(self, prompt: str, position: int) -> int:
        return shared_length(prompt, self.text[position : position + len(prompt)])

    # Whether everything is there

    def _require_whole(self) -> None:
        self._require_options()
        for number in range(len(self._messages)):
            self._require_message(number, self._surroundings(number))

    def _surroundings(self, number: int) -> str:
        """The text between the marks of the message's neighbours, or up to its own if it moved."""
        floor, ceiling = self._floors[number], self._ceilings[number]
        end = self._ends.get(number)
        if end is None and self._messages[number]["role"] in _SYSTEM_ROLES:
            return self.text
        is_in_order = floor <= (ceiling if end is None else end) <= ceiling
        return self.text[floor:ceiling] if is_in_order else self.text[: end or len(self.text)]

    def _texts(self, number: int) -> Iterator[tuple[str, str]]:
        """Each text of a message that must reach the sample, after the name of its kind."""
        message = self._messages[number]
        thoughts = {message[key] for key in REASONING if key in message}
        if message["role"] == "assistant" and END_THINK in message.get("content", ""):
            thoughts.add(message["content"].partition(END_THINK)[0].rpartition(THINK)[2])
        yield "content", _answer_of(message)
        if number == self._last_answer:  # a template may rightly drop that of earlier turns
            yield from (("reasoning", thought) for thought in {x.strip() for x in thoughts})
        for call in map(function_of, message.get("tool_calls", ())):
            said = [call.get("name"), decoded(call.get("arguments")), call.get("parameters")]
            yield from (("tool_calls", text) for text in strings(said, keys=True))
        for key in other_keys(message):
            yield from ((key, text) for text in strings(decoded(message[key])))
        yield from (("tools", text) for text in _tool_texts(decoded(message.get("tools"))))

    def _require_message(self, number: int, text: str) -> None:
        has_lost_its_mark = self._marked[number] is not self._messages[number]
        has_lost_its_mark &= number not in self._ends
        if has_lost_its_mark and _answer_of(self._messages[number]).strip():
            raise _left_out(f"the content of {self._name(number)}")
        texts = list(self._texts(number))
        if _holds(text, [one for _, one in texts]):
            return
        lacking = (k for k, _ in texts if not _holds(text, [x for kind, x in texts if kind == k]))
        kinds = dict.fromkeys(kind for kind, _ in texts)
        raise _left_out(f"the {next(lacking, [*kinds][-1])} of {self._name(number)}")

    def _require_options(self) -> None:
        options = self._options
        for name, value in options.items():
            is_printed = name in ("tools", "documents")  # any other may just be a switch
            if not (value if is_printed else prose(value)):
                continue
            try:
                others = {key: x for key, x in options.items() if key != name}
                is_unused = self._template.render(self._messages, others) == self.text
            except RefusedByTemplate:
                is_unused = False
            texts = _tool_texts(value) if name == "tools" else strings(value)
            if is_unused or (is_printed and not _holds(self.text, list(texts))):
                raise _left_out(f'its "{name}"' if is_unused else f'a part of its "{name}"')
        said = [self.text, *strings(self._messages)]
        if problem := left_beside(self._conversation.beside, said):
            raise TemplateProblem(problem)

    def _name(self, number: int) -> str:
        message = self._messages[number]
        words = " ".join(message.get("content", "").split())
        return f"the {message['role']} message" + (f" {words[:30]!r}" if words else "")

    def _cannot_follow(self, number: int, what: str) -> TemplateProblem:
        return TemplateProblem(
            f"is rewritten by the chat template so much that orthotrain can't tell where "
            f"{self._name(number)} {what}. Give each of its turns a row of its own."
        )


def _left_out(what: str) -> TemplateProblem:
    return TemplateProblem(
        f"would lose {what}, which the chat template leaves out. Use a template that prints it, "
        'take it out of the row, or if it only describes the row, move it into "metadata".'
    )


def _holds(text: str, pieces: list[str]) -> bool:
    """Whether `text` has every word of all the pieces, however a template has laid them out."""
    pieces = [piece.strip() for piece in pieces if piece.strip()]
    if len(pieces) <= 1 and "".join(pieces) in text:
        return True
    text, wanted = _unescaped(text), _words(_unescaped("\n".join(pieces)))
    # A word may be joined to the template's own text.
    return all(text.count(word) >= wanted[word] for word in wanted - _words(text))


def _unescaped(text: str) -> str:
    """The text in lower case and without JSON's escapes, which is the same on either side."""
    text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return re.sub(r"\\+[bfnrt]?|[\0-\x1f]", " ", text).casefold()


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+|\S", text))


def _answer_of(message: Message) -> str:
    """A message's content, without the assistant's <think> block."""
    content: str = message.get("content", "")
    if message["role"] != "assistant":
        return content
    if END_THINK in content:
        thought, _, answer = content.partition(END_THINK)
        content = f"{thought.rpartition(THINK)[0]} {answer}"
    return content.replace(THINK, " ")


def _tool_texts(tools: Any) -> Iterator[str]:
    """The names and descriptions of the tools and of their parameters."""
    for tool in tools if isinstance(tools, list) else ():
        function = function_of(tool) if isinstance(tool, dict) else {}
        yield from strings([function.get("name"), function.get("description")])
        schema = function.get("parameters")
        properties = schema.get("properties") if isinstance(schema, dict) else None
        for name, one in properties.items() if isinstance(properties, dict) else ():
            yield from strings([name, isinstance(one, dict) and one.get("description")])


def _with_mark(message: Message, number: int) -> Message:
    """The message with its mark, placed before trailing white space that a template may trim."""
    content = message.get("content", "")
    if "tool_calls" in message and not content.strip():  # a mark would make it say something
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
