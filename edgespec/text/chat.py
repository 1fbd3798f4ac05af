"""A chat template and its tokenizer together: only the template makes control tokens."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from edgespec.errors import EdgespecError, UsageError
from edgespec.text.contract import Tokenizer
from edgespec.text.conversation import Conversation, Objects
from edgespec.text.markers import ANSWER_TAGS, Markers
from edgespec.text.template import ChatTemplate
from edgespec.text.tool_calls import written_calls

_MARK = "edgespec{}mark"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_TURNS = [
    {"role": role, "content": _MARK.format(i)}
    for i, role in enumerate(("user", "assistant", "user"))
]
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _FUNCTION}
_CALLED = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_CALLED]}
_RESULT = {"role": "tool", "content": "a", "name": "f", "tool_call_id": _CALLED["id"]}
# Rare ideographs: they have no case, are no space, and come through repr as they are.
_STAND_INS = range(0x20000, 0x2A6D6)


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template

    @cached_property
    def framing(self) -> frozenset[int]:
        """The added tokens that the template puts round turns, which not all models mark."""
        system, (user, answer, _) = {"role": "system", "content": "a"}, _TURNS
        samples = [self._sample(_TURNS), self._sample([system, *_TURNS])]
        samples += [self._sample([user, turn, _RESULT], [_TOOL]) for turn in (answer, _CALL)]
        text = "\n".join([*samples, self._sample([user, answer], asking=False)])
        added = self._tokenizer.added
        return frozenset(
            id
            for id in set(self._tokenizer.encode(text, False)) & added.keys()
            if added[id].special or re.fullmatch(r"<.+>|\[.+\]", added[id].text)
        )

    @cached_property
    def turn_ends(self) -> list[int]:
        """The control tokens that close an assistant's turn: an earlier, the last, and a call."""
        user, answer, question = _TURNS

        def controls(text: str) -> list[str]:
            return [found for found in self._spellings.findall(text) if found not in ANSWER_TAGS]

        ends = []
        for text in (self._sample(_TURNS), self._sample([user, answer], asking=False)):
            ends += controls(
                text.partition(answer["content"])[2].partition(question["content"])[0]
            )[:1]
        call = self._sample([user, _CALL], [_TOOL], asking=False)
        if call != self._sample([user, _CALL], [_TOOL]):  # some templates always ask for more
            ends += [end for end in controls(call)[-1:] if call.rstrip().endswith(end)]
        return [self._controls[end] for end in ends]

    @cached_property
    def frames(self) -> dict[tuple[str, str], str]:
        """What the template writes between two roles' messages. The start and end have none."""
        system, (user, answer, question) = {"role": "system", "content": _MARK.format(3)}, _TURNS
        frames: dict[tuple[str, str], str] = {}
        for turns in ([system, user], [user, answer, question]):
            parts = _MARKS.split(self._sample(turns))[::2]
            roles = ["", *(turn["role"] for turn in turns), ""]
            if len(parts) == len(turns) + 1:
                frames |= dict(zip(pairwise(roles), parts, strict=True))
        return frames

    @cached_property
    def markers(self) -> Markers:
        added = {token.text for token in self._tokenizer.added.values()}
        return Markers.of(added, self._template.source)

    @property
    def thinks_badly_with_tools(self) -> bool:
        """As SmolLM3, whose template has no place of its own for a thought, a call or a result."""
        return self.markers.thinks and self._hides_results

    def shows_tools(self, conversation: Conversation, rendered: str) -> bool:
        try:
            return replace(conversation, tools=None).render(self._template) != rendered
        except EdgespecError:
            return True  # it cannot do without them

    def all_shown(self, conversation: Conversation) -> Conversation:
        """Templates pass over what they do not know, or what stands in the wrong place.

        Calls that would so be lost join their message's text, and a system message opens the next
        user message. Other messages are refused.
        """
        messages = list(map(self._with_tools_shown, conversation.messages))
        if conversation.tools and self.thinks_badly_with_tools:
            conversation = self._past_thoughts(conversation, messages)
            messages = conversation.messages
        lost, kept, carried = self._left_out(replace(conversation, messages=messages)), [], ""
        for index, message in enumerate(messages):
            if index in lost and message["role"] == "system":
                carried += message["content"] + "\n\n"
            elif carried and message["role"] == "user":
                kept.append(message | {"content": carried + message["content"]})
                carried = ""
            else:
                kept.append(message)
        shown = replace(conversation, messages=kept)
        if lost and (carried or self._left_out(shown)):
            index = min(lost, key=lambda i: (messages[i]["role"] == "system", i))
            raise UsageError(
                f"this model's chat template would leave out message {index + 1}, "
                f"whose role is {messages[index]['role']!r:.40}"
            )
        return shown

    def encode(self, text: str, conversation: Conversation) -> list[int]:
        """`text` is what the template made of the conversation."""
        tokens = self._tokenizer.encode(text, False)  # the template writes the begin token
        parts = self._parts(text, conversation)
        controls = frozenset(self._controls.values())
        own = [part for part in parts if isinstance(part, int)]
        spelt = [self._controls[spelling] for spelling in self._spellings.findall(text)]
        # The tokens are counted too, since a normalizer can make one of other letters.
        if spelt == own and Counter(own) >= Counter(token for token in tokens if token in controls):
            return tokens
        return self._tokenizer.encode_parts(parts, controls)

    @cached_property
    def _shows_calls(self) -> bool:
        calls: Objects = [_CALL, _CALL | {"tool_calls": []}]
        turns: list[Objects] = [[_TURNS[0], call, _RESULT] for call in calls]
        with_call, without = (self._sample(each, [_TOOL]) for each in turns)
        return with_call != without

    @cached_property
    def _hides_results(self) -> bool:
        """Whether a tool's result looks just like the user's words, as under SmolLM3's template."""
        results: Objects = [_RESULT, {"role": "user", "content": _RESULT["content"]}]
        one, other = (self._sample([*_TURNS[:2], each], [_TOOL]) for each in results)
        return one == other != ""

    def _with_tools_shown(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool" and self.markers.writes_json and self._hides_results:
            # Unmarked, the model mostly calls again. These tags belong with those of its calls.
            is_marked = (content := message["content"]).lstrip().startswith("<tool_response>")
            marked = content if is_marked else f"<tool_response>\n{content}\n</tool_response>"
            return message | {"content": marked}
        if "tool_calls" not in message or self._shows_calls:
            return message
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        parts = message["content"], written_calls(message["tool_calls"], self.markers)
        return rest | {"content": "\n".join(filter(None, parts))}

    def _past_thoughts(self, asked: Conversation, shown: Objects) -> Conversation:
        """Where it thinks about a tool's result, SmolLM3 calls again or ends with no answer.

        So its turns among tools get empty thoughts, unless the caller has chosen.
        """
        (opener, closer), messages = self.markers.thought, list(shown)
        if asked.continues or asked.render(self._template).rstrip().endswith(closer):
            return replace(asked, messages=messages)
        empty = f"{opener}\n\n{closer}\n"
        for index, message in enumerate(shown):
            if "tool_calls" in asked.messages[index] and opener not in message["content"]:
                messages[index] = message | {"content": empty + message["content"]}
        if shown[-1]["role"] != "tool" or "enable_thinking" in asked.arguments:
            return replace(asked, messages=messages)
        begun = {"role": "assistant", "content": empty}
        return replace(asked, messages=[*messages, begun], continues=True)

    def _left_out(self, conversation: Conversation) -> set[int]:
        messages = conversation.messages
        marked = [message | {"content": _MARK.format(i)} for i, message in enumerate(messages)]
        try:
            text = replace(conversation, messages=marked).render(self._template)
        except EdgespecError:
            return set()  # it reads the content itself
        wanted = (i for i, m in enumerate(messages) if m["content"] and not m.get("tool_calls"))
        return set(wanted) - set(map(int, _MARKS.findall(text)))

    def _sample(self, messages: Objects, tools: Objects | None = None, asking: bool = True) -> str:
        """Nothing, if the template does not take these messages."""
        try:
            return self._template.render(messages, tools, asking) or " "
        except EdgespecError:
            return ""

    @cached_property
    def _controls(self) -> dict[str, int]:
        added = self._tokenizer.added.items()
        return {
            t.text: id
            for id, t in added
            if t.text and (t.special or id in self.framing or t.text in ANSWER_TAGS)
        }

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(list(self._controls))})")

    def _parts(self, text: str, conversation: Conversation) -> list[str | int]:
        """The text, cut at those control tokens that the template itself wrote."""
        mask = _Mask(
            list(self._controls), text + json.dumps(vars(conversation), ensure_ascii=False)
        )
        masked = replace(
            conversation,
            messages=list(map(mask.message, conversation.messages)),
            tools=mask.value(conversation.tools),
            arguments={name: mask.value(value) for name, value in conversation.arguments.items()},
        )
        if mask.used:
            text = masked.render(self._template)
        pieces = enumerate(self._spellings.split(text))
        return [self._controls[piece] if i % 2 else mask.undo(piece) for i, piece in pieces]


class _Mask:
    """Replaces the first letter of a control token, in text that a template is about to see.

    A bracket is replaced wherever it stands, since a template may join or edit what it is given.
    """

    def __init__(self, spellings: Sequence[str], all_text: str) -> None:
        initials = sorted({spelling[0] for spelling in spellings})
        brackets = [initial for initial in initials if initial in string.punctuation]
        risky = _any_of([*brackets, *(s for s in spellings if s[0] not in brackets)])
        self._anywhere = re.compile(f"(?={risky}).", re.DOTALL)
        self._in_answers = re.compile(f"(?!{_any_of(list(ANSWER_TAGS))})(?={risky}).", re.DOTALL)
        taken = set(all_text)
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        self._stand_ins = dict(zip(initials, free, strict=False))
        if len(self._stand_ins) < len(initials):
            raise UsageError("the prompt holds too many different rare characters")
        self.used = False

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = self.value(message)
        if message["role"] == "assistant":
            masked["content"] = self._in_answers.sub(self._replace, message["content"])
        return masked

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.value(key): self.value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.value(member) for member in value]
        return self._anywhere.sub(self._replace, value) if isinstance(value, str) else value

    def undo(self, text: str) -> str:
        for initial, stand_in in self._stand_ins.items() if self.used else ():
            text = text.replace(stand_in, initial).replace(json.dumps(stand_in)[1:-1], initial)
        return text

    def _replace(self, found: re.Match[str]) -> str:
        self.used = True
        return self._stand_ins[found[0]]


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
