"""The tags that a model puts round its thoughts and its tool calls."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Stage = Literal["start", "thought", "answer"]  # where a prompt leaves the model's turn

THOUGHT_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
CALL_TAGS = {
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|tool_call>": "<tool_call|>",
    "<tool_call>": "</tool_call>",
    "<|tool_call|>": "",
    "[TOOL_CALLS]": "",
    "<|python_tag|>": "",
}
_GRANITE_WRAPPER = ("<response>", "</response>")
GEMMA_QUOTE = '<|"|>'
# A model writes these in its own answers. So they are shown even where they are control tokens,
# and are tokens again when an answer is sent back.
ANSWER_TAGS = frozenset(
    {*THOUGHT_TAGS, *THOUGHT_TAGS.values(), *CALL_TAGS, *CALL_TAGS.values()}
    | {"<|channel>", "[ARGS]", "[CALL_ID]", GEMMA_QUOTE}
) - {""}

# In gpt-oss's format, harmony, a turn is several messages, each on a channel.
CHANNEL, MESSAGE, MESSAGE_END = "<|channel|>", "<|message|>", "<|end|>"
HARMONY_TAGS = frozenset({CHANNEL, MESSAGE, MESSAGE_END, "<|start|>", "<|constrain|>"})


def is_harmony(tags: Collection[str]) -> bool:
    return CHANNEL in tags and MESSAGE in tags


@dataclass(frozen=True)
class Markers:
    thought: tuple[str, str] = ("<think>", "</think>")
    thinks: bool = False  # whether the model is known to
    call: tuple[str, str] = ("", "")  # with none, a call is a whole answer of bare JSON
    writes_json: bool = False  # between those tags, and not XML or Python
    wrapper: tuple[str, str] = ("", "")  # round the answer that follows a thought
    # Only in harmony: what follows a thought, and what then opens a call or the answer.
    next_message: str = ""
    call_header: str = ""
    answer_header: str = ""

    @classmethod
    def of(cls, added_tokens: Collection[str], template: str) -> "Markers":
        """What the template names counts first, as tokenizers are shared between models."""
        if is_harmony(added_tokens):
            return _HARMONY

        def known(tags: dict[str, str]) -> tuple[str, str] | None:
            found = [pair for pair in tags.items() if (pair[1] or pair[0]) in template]
            found += [pair for pair in tags.items() if (pair[1] or pair[0]) in added_tokens]
            return next(iter(found), None)

        thought, call = known(THOUGHT_TAGS), known(CALL_TAGS)
        if call is None or call[0] == "<|python_tag|>":  # Llama 3 seldom writes it
            call = cls.call
        writes_json = call[0] == "<tool_call>" and not re.search("<function=|<arg_key>", template)
        wrapper = _GRANITE_WRAPPER if "".join(_GRANITE_WRAPPER) in template else cls.wrapper
        return cls(thought or cls.thought, thought is not None, call, writes_json, wrapper)

    @property
    def is_harmony(self) -> bool:
        return bool(self.answer_header)

    @property
    def thought_ends(self) -> tuple[str, ...]:
        """Gemma 4 and Ministral may begin a call without closing their thought."""
        opener, closer = self.call[0], self.thought[1]
        return (closer, opener) if opener in ("<|tool_call>", "[TOOL_CALLS]") else (closer,)

    @property
    def trailers(self) -> tuple[str, ...]:
        """What is no part of an answer that it ends: Gemma 4 may add an empty thought."""
        opener, closer = self.thought
        return (f"{opener}\n{closer}", closer) if closer == "<channel|>" else ()

    def stage_after(self, prompt_end: str, begun: str = "") -> Stage:
        """`begun` is the assistant's message, if the answer continues one."""
        opener, closer = self.thought
        if begun.strip():
            return "thought" if begun.rfind(opener) > begun.rfind(closer) else "answer"
        if (end := prompt_end.rstrip()).endswith(opener):
            return "thought"
        return "answer" if end.endswith((closer, self.answer_header or closer)) else "start"


_HARMONY = Markers(
    thought=(f"{CHANNEL}analysis{MESSAGE}", MESSAGE_END),
    thinks=True,
    call=("to=functions", ""),
    next_message="<|start|>assistant",
    call_header=f"{CHANNEL}commentary ",
    answer_header=f"{CHANNEL}final{MESSAGE}",
)
