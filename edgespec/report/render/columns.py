"""The figures of a report's row: their headings, what they mean, and how they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edgespec.report.bench.figures import Row
from edgespec.report.render.wording import MISSING, duration, interval, number, percent, size, times


@dataclass(frozen=True)
class Column:
    field: str  # of Row
    heading: str
    write: Callable[[Any], str]
    meaning: str

    def cell(self, row: Row) -> str:
        value = getattr(row, self.field)
        return MISSING if value is None else self.write(value)


COLUMNS = (
    Column("tokens_per_second", "Tokens/s", number, "Decoding speed, after the first token."),
    Column(
        "spread",
        "Spread",
        lambda ends: "-".join(map(number, ends)),
        "Tokens a second on the slowest and on the fastest prompt.",
    ),
    Column(
        "speedup",
        "Speed-up",
        times,
        "Wall clock, over edgespec's plain decoding at the same temperature.",
    ),
    Column(
        "speedup_interval",
        "95% interval",
        interval,
        "Of the speed-up, from how much it varies between prompts.",
    ),
    Column("mbsu", "MBSU", times, "The speed-up if only memory traffic cost anything."),
    Column("request_speedup", "With prefill", times, "The speed-up with prefill time counted."),
    Column(
        "identical",
        "Same output",
        lambda same: "yes" if same else "NO",
        "Whether every answer's tokens equal those of the same engine's plain decoding.",
    ),
    Column("first_token_seconds", "First token", duration, "The median wait for the first token."),
    Column("prompt_tokens_per_second", "Prefill tokens/s", number, "Speed over the prompt."),
    Column(
        "prefill_peak_share",
        "Of int8 peak",
        percent,
        "Prefill's multiply-adds a second, as a share of the measured int8 peak.",
    ),
    Column("tokens_a_pass", "Tokens a pass", number, "Tokens gained for each pass of the target."),
    Column(
        "rows_a_pass", "Rows a pass", number, "Tokens put through a pass, draft tokens included."
    ),
    Column("draft_passes_a_round", "Draft passes", number, "Draft passes for each target pass."),
    Column("bytes_a_token", "Bytes a token", size, "Memory read for each token of the answer."),
    Column(
        "bandwidth_share",
        "Bandwidth used",
        percent,
        "Bytes read a second, as a share of the measured memory bandwidth.",
    ),
    Column(
        "python_share",
        "Python share",
        percent,
        "The share of decoding time spent outside the backend's calls.",
    ),
    Column(
        "peak_memory_bytes",
        "Peak memory",
        size,
        "The most memory held by a fresh process that runs the default method.",
    ),
)
_FIRST_COST = [column.field for column in COLUMNS].index("tokens_a_pass")
GROUPS = COLUMNS[:_FIRST_COST], COLUMNS[_FIRST_COST:]  # together they are too wide for a page
# A list, so it has a table of its own.
ACCEPTANCE = "Draft tokens accepted, by depth"
ACCEPTANCE_MEANING = "Of the passes with a draft token at that depth, the share that accepted it."
