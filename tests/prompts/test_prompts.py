import json
from collections import Counter

import pytest

from edgespec.errors import UsageError
from edgespec.prompts import Prompt, builtin_prompts, even_sample, files, read_prompts


def user(text):
    return ({"role": "user", "content": text},)


ROWS = [
    {"turns": ["Grüße\u2028an alle", "second"], "category": "coding", "reference": ["yes", "no"]},
    {"messages": list(user("b")), "category": "coding"},
    {"prompt": "c"},
    {"text": "d"},
]
EXPECTED = [
    Prompt(user("Grüße\u2028an alle"), None, "chat", "yes"),
    Prompt(user("b"), None, "coding"),
    Prompt(user("c")),
    Prompt(text="d"),
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def write_and_read(data, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n \r\n".join(["", *LINES, ""]),
        "\r".join(LINES),
        json.dumps(ROWS, indent=2),
    ],
    ids=["lines", "crlf-and-blanks", "cr", "array"],
)
def test_every_way_of_saving_reads_alike(read, text, encoding):
    assert read(text.encode(encoding)) == read(text.encode(encoding), "rows.txt") == EXPECTED


def test_plain_text_is_divided_at_blank_lines(read):
    prompts = read("[Intro] one\r\ntwo\r\n \r\n\r\nthree\r\n", "notes.txt")
    assert prompts == [Prompt(text="[Intro] one\ntwo"), Prompt(text="three")]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"question": "a"}', "its keys are 'question'"),
        (b'"a"', "must be an object"),
        (b'{"prompt": " "}', "not be empty"),
        (b'{"turns": []}', "list of strings"),
        (b'{"messages": [{"role": "user"}]}', "every message"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"\x00\x01", "binary"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, second_line, cause):
    with pytest.raises(UsageError, match=rf"prompts\.jsonl, line 2: .*{cause}"):
        read(b'{"prompt": "fine"}\n' + second_line + b'\n{"prompt": "fine"}\n')


@pytest.mark.parametrize(
    ("data", "cause"),
    [("", "no prompts"), ("[]", "no prompts"), ('[{"text": "a"}', "close"), ("x" * 101, "larger")],
)
def test_a_useless_file_is_refused(read, monkeypatch, data, cause):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(UsageError, match=cause):
        read(data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent"):
        read_prompts(tmp_path / "absent")


def test_a_sample_is_even_over_and_within_categories():
    sizes = {"a": 9, "b": 1, "c": 4}
    prompts = [Prompt(text=f"{c}{i}", category=c) for c, n in sizes.items() for i in range(n)]
    assert [p.text for p in even_sample(prompts, 6)] == ["a1", "b0", "c1", "a4", "c3", "a7"]
    assert (
        Counter(even_sample(prompts, 99)) == Counter(even_sample(prompts, None)) == Counter(prompts)
    )
    with pytest.raises(UsageError, match="at least 1"):
        even_sample(prompts, 0)


def test_the_builtin_sets_are_varied_and_disjoint():
    calibration, benchmark = builtin_prompts("calibration"), builtin_prompts("benchmark")
    assert len({p.messages[0]["content"] for p in calibration + benchmark}) == 128 + 18
    assert len({p.category for p in calibration[:32]}) >= 20
    categories = ["chat", "translation", "summarization", "qa", "math_reasoning", "rag"]
    assert Counter(p.category for p in benchmark) == dict.fromkeys(categories, 3)
