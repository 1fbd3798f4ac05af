import json

import pytest

from edgespec.text.tool_calls import ToolCallSplitter

CALL = '{"name": "add", "arguments": {"note": "</tool_call>"}}'
ARGUMENTS = '{"note": "</tool_call>"}'


def split(text, step):
    splitter = ToolCallSplitter({"add"})
    prose = "".join(splitter.push(text[i : i + step]) for i in range(0, len(text), step))
    held, calls = splitter.finish()
    return prose + held, [
        (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls
    ]


@pytest.mark.parametrize("step", [1, 5, 1000])
@pytest.mark.parametrize(
    ("text", "prose", "count"),
    [
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Sure.", 2),
        (f"<tool_call>[{CALL}]</tool_call>", "", 1),
        (f' {{"name": "add", "parameters": {ARGUMENTS}}}', "", 1),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}", "", 1),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, prose, count, step):
    assert split(text, step) == (prose, [("add", json.loads(ARGUMENTS))] * count)


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "a < b, and [T] <tool ",
        f"For example {CALL}",
        '{"name": "subtract", "arguments": {}}',
        '{"name": "add", "arguments": 3}',
        'Sure. <tool_call>{"name": "add", "argum',
        "<tool_call>[]</tool_call>",
    ],
)
def test_anything_else_stays_text(text, step):
    assert split(text, step) == (text, [])
