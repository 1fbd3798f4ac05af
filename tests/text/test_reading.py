import json
import random

import pytest

from edgespec.text.markers import Markers
from edgespec.text.reading import reader
from edgespec.text.tool_calls import written_calls

NOTE = {"note": "</tool_call>"}
ARGUMENTS = json.dumps(NOTE)
CALL = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
PROPERTIES = {
    "id": {"type": "string"},
    "n": {"type": "number"},
    "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
FUNCTIONS = {"add": {"parameters": {"properties": PROPERTIES}}}
HARMONY, TAGS = Markers.of({"<|channel|>", "<|message|>"}, ""), Markers()
STEPS = pytest.mark.parametrize("step", [1, 5, 1000])


def read(text, step, markers=TAGS, stage="start", functions=FUNCTIONS):
    reading = reader(markers, stage, functions)
    parts = [reading.push(text[i : i + step]) for i in range(0, len(text), step)]
    parts.append(reading.push("", last=True))
    calls = [json.loads(c["function"]["arguments"]) for part in parts for c in part.tool_calls]
    return "".join(p.reasoning for p in parts), "".join(p.answer for p in parts), calls


@STEPS
@pytest.mark.parametrize(
    ("text", "prose", "count"),
    [
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", "Sure.", 2),
        (f"<tool_call>[{CALL}]</tool_call>", "", 1),
        (f"<tool_call>{CALL}", "", 1),
        (f"One.\n<tool_call>{CALL}</tool_call>\nTwo.", "One.\nTwo.", 1),
        (f"<tool_call>{CALL}</tool_call>\nTwo.", "Two.", 1),
        (f"Use <tool_call> so: <tool_call>{CALL}</tool_call>", "Use <tool_call> so:", 1),
        (f' {{"name": "add", "parameters": {ARGUMENTS}}}', "", 1),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (f"[TOOL_CALLS][{CALL}, {CALL}] Done.", "Done.", 2),
        (f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]add[ARGS]{ARGUMENTS}", "", 2),
        (f"[TOOL_CALLS]add[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}", "", 1),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, prose, count, step):
    assert read(text, step) == ("", prose, [NOTE] * count)


@STEPS
@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=add>\n<parameter=id>\n007\n</parameter>\n<parameter=n>\n2\n"
        "</parameter>\n<parameter=code>\na: 'b',\n c\n</parameter>\n<parameter=more>\n"
        '[True, {"k": None}]\n</parameter>\n</function>\n</tool_call>',
        "<|tool_call_start|>[add(id='007', n=2, code=\"a: 'b',\\n c\", more=[true, {'k': None}])]"
        "<|tool_call_end|>",
        '<|tool_call>call:add{id:<|"|>007<|"|>,n:2,code:<|"|>a: \'b\',\n c<|"|>,'
        "more:[true,{k:null}]}<tool_call|>",
    ],
    ids=["XML", "Python", "Gemma 4"],
)
def test_other_forms_keep_their_types(text, step):
    arguments = {"id": "007", "n": 2, "code": "a: 'b',\n c", "more": [True, {"k": None}]}
    assert read(f"Sure.{text}", step) == ("", "Sure.", [arguments])


def test_xml_keeps_a_number_as_text_where_the_schema_wants_text():
    text = "<tool_call><function=add><parameter=id>1</parameter><parameter=code>2</parameter>"
    assert read(text + "</function></tool_call>", 9)[2] == [{"id": "1", "code": "2"}]


@STEPS
@pytest.mark.parametrize(
    "text",
    [
        " a < b, and [T] <tool ",
        " <thin air",
        f"For example {CALL}",
        '{"name": "subtract", "arguments": {}}',
        '{"name": "add", "arguments": 3}',
        'Sure. <tool_call>{"name": "add", "argum',
        "<tool_call>[]</tool_call>",
        "<tool_call><function=add><parameter=id>1</function></tool_call>",
        "<|tool_call_start|>[add(id=open('x'))]<|tool_call_end|>",
        "<|tool_call_start|>[add(1)]<|tool_call_end|>",
        "Later <think> is only a word </think>",
    ],
)
def test_anything_else_stays_text(text, step):
    assert read(text, step) == ("", text, [])


@STEPS
@pytest.mark.parametrize(
    ("tag", "opener", "closer"),
    [
        ("</think>", "<think>", "</think>"),
        ("[/THINK]", "[THINK]", "[/THINK]"),
        ("<channel|>", "<|channel>thought", "<channel|>"),
    ],
)
def test_a_thought_is_apart_and_holds_no_call(tag, opener, closer, step):
    markers, thought = Markers.of({tag}, ""), f"Try <tool_call>{CALL}</tool_call>\n so."
    text = f"\n{thought}\n{closer}\n\nYes. <tool_call>{CALL}</tool_call>"
    assert read(opener + text, step, markers) == (thought, "Yes.", [NOTE])
    assert read(text, step, markers, "thought") == (thought, "Yes.", [NOTE])
    assert read(f"{opener}a{closer}\n{closer}\nb", step, markers) == ("a", "b", [])
    assert read(f"{opener} cut sho", step, markers) == ("cut sho", "", [])
    assert read(f"{opener}a{closer}\n b ", step, markers, functions={}) == ("a", "b ", [])


@STEPS
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.add <|constrain|>json",
        " to=functions.add<|channel|>commentary json",
    ],
)
def test_harmony_is_read_by_channel(header, step):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert read(f"{thought}{header}<|message|>{ARGUMENTS}", step, HARMONY) == ("Hm.", "", [NOTE])
    assert read(f"{thought}<|channel|>final<|message|>4", step, HARMONY) == ("Hm.", "4", [])


@pytest.mark.parametrize("tag", ["</tool_call>", "<|tool_call_end|>", "[TOOL_CALLS]", "none"])
def test_written_calls_read_back(tag):
    calls = [{"function": {"name": "add", "arguments": {"a": [1, "é'\n", None]}}}] * 2
    text = written_calls(calls, Markers.of({tag}, ""))
    assert read(text, 3) == ("", "", [call["function"]["arguments"] for call in calls])


def test_the_cuts_never_matter():
    luck = random.Random(0)
    pieces = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", CALL, CALL]
    pieces += ["a", " ", "\n", "<", "{"]
    for _ in range(1500):
        text = "".join(luck.choices(pieces, k=luck.randint(0, 9)))
        assert read(text, 1) == read(text, luck.randint(2, 9)) == read(text, 9999), text


GEMMA = Markers.of({"<channel|>", "<tool_call|>"}, "")
MINISTRAL = Markers.of({"[/THINK]", "[TOOL_CALLS]"}, "")
GRANITE = Markers.of((), "<think></think> <response></response>")


@STEPS
@pytest.mark.parametrize(
    ("markers", "text", "expected"),
    [
        (GRANITE, "<think>a</think>\n<response> b\n</response>\n", ("a", "b", [])),
        (GRANITE, "<think>a</think><response></response>b</response>", ("a", "</response>b", [])),
        (GRANITE, "<think>a</think><response>b</resp", ("a", "b</resp", [])),
        (GRANITE, "<response>b</response>", ("", "<response>b</response>", [])),
        (TAGS, "<think>a</think><response>b</response>", ("a", "<response>b</response>", [])),
        (GEMMA, "b\n<|channel>thought\n<channel|>", ("", "b", [])),
        (GEMMA, "b<channel|>", ("", "b", [])),
        (GEMMA, "<|channel>thought\na<|tool_call>call:add{}<tool_call|>", ("a", "", [{}])),
        (MINISTRAL, "[THINK]a[TOOL_CALLS]add[ARGS]{}", ("a", "", [{}])),
    ],
)
def test_a_familys_own_marks_are_no_part_of_the_answer(markers, text, expected, step):
    assert read(text, step, markers) == expected


@pytest.mark.parametrize("markers", [GEMMA, GRANITE], ids=["Gemma 4", "Granite"])
def test_the_cuts_never_matter_to_those_marks(markers):
    luck, (opener, closer) = random.Random(0), markers.thought
    pieces = [opener, closer, *markers.wrapper, *markers.trailers, "a", " ", "\n", "<"]
    pieces += ["<|tool_call>", "<|tool_call>call:add{}<tool_call|>"]
    for _ in range(500):
        text = luck.choice(["", opener + closer]) + "".join(luck.choices(pieces, k=6))
        assert read(text, 1, markers) == read(text, 4, markers) == read(text, 999, markers), text


@pytest.mark.parametrize(
    "text",
    [
        "<|tool_call_start|>[get-time(from='a=(\nb', a-b=\"'c=\")]<|tool_call_end|>",
        '<|tool_call>call:get-time{"from":<|"|>a=(\nb<|"|>,\'a-b\':<|"|>\'c=<|"|>}<tool_call|>',
    ],
    ids=["Python", "Gemma 4"],
)
def test_names_need_not_be_identifiers(text):
    arguments = {"from": "a=(\nb", "a-b": "'c="}
    assert read(text, 7, functions={"get-time": {}}) == ("", "", [arguments])
