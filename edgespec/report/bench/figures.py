"""A benchmark's report. `dataclasses.asdict` of it is the JSON; `docs/reports.md` explains it."""

from dataclasses import dataclass, field

from edgespec.report.quality.figures import Tradeoffs

VERSION = 1
ALL = "all"  # the category that sums the others up

# edgespec's methods. A peer's are its name, then PLAIN, FOR_PREFILL, "draft model" or "lookup".
PLAIN = "plain"
DEFAULT = "speculative"
NO_DRAFT = "no draft model"
NAMED = "named drafters"
WHOLE_HEAD = "untrimmed draft"
SAMPLED_PLAIN = "plain, sampled"
SAMPLED = "speculative, sampled"
FOR_PREFILL = "for prefill"  # plain, at the settings that prefill fastest

DECODING, REQUESTS, PREFILL = "decoding", "whole requests", "prefill"  # as Lead.figure


@dataclass(frozen=True)
class Device:
    cpu: str
    backend: str
    kernels: str | None
    threads: int
    bandwidth: float  # bytes a second, from the best of several plain reads
    contended_cores: float = 0.0  # of those that the run needed, how many other programs took
    int8_peak: float | None = None  # multiply-adds a second, in bare dot-product instructions


@dataclass(frozen=True)
class Workload:
    target: str
    draft: str | None
    weights: str
    prompts: int
    max_tokens: int
    temperature: float | None  # of the sampled methods
    target_bytes: int  # weights read in a pass
    target_weights: int  # multiplications a row
    draft_bytes: int | None
    load_seconds: float
    body_weights: int = 0  # multiplications a row of a prompt, which skips the head


@dataclass(frozen=True)
class Row:
    """One method on one category. For ALL, speeds and ratios are geometric means of categories.

    None is what the method does not have, or a peer does not tell.
    """

    category: str
    method: str
    tokens_per_second: float  # decoding
    spread: tuple[float, float]  # the slowest and the fastest prompt
    speedup: float  # wall clock, over edgespec's plain decoding at the same temperature
    request_speedup: float  # the same, with the prompt's time
    first_token_seconds: float  # median
    prompt_tokens_per_second: float
    tokens_a_pass: float | None
    rows_a_pass: float | None
    draft_passes_a_round: float | None
    acceptance_by_depth: list[float] | None  # of the passes that held a draft token that far ahead
    mbsu: float | None  # the speed-up if only memory traffic cost anything
    bytes_a_token: float | None
    bandwidth_share: float | None
    python_share: float | None  # of decoding time, outside the backend's calls
    peak_memory_bytes: int | None  # of a fresh process that runs the default method
    identical: bool  # every answer's tokens equal those of the same engine's plain decoding
    speedup_interval: tuple[float, float] | None = None  # 95%; one prompt gives none
    drafted: int | None = None  # draft tokens checked
    passes_by_depth: list[int] | None = None  # that held a draft token that far ahead
    prompt_speeds: list[float] = field(default_factory=list)  # 0 for a one-token answer
    prefill_peak_share: float | None = None  # of Device.int8_peak


@dataclass(frozen=True)
class PassCost:
    engine: str  # "edgespec", or a peer
    context_tokens: int
    rows: int
    seconds: float  # median
    peak_share: float | None = None  # of Device.int8_peak


@dataclass(frozen=True)
class LongContext:
    """One engine at one setting, which prefills from an empty cache and then decodes plainly."""

    engine: str  # "edgespec", or a peer
    settings: str
    prompt_tokens: int
    repeats: int
    prompt_tokens_per_second: float  # median
    tokens_per_second: float  # median, of decoding
    resumed: bool = False  # some of its readings are from an interrupted run
    prefill_peak_share: float | None = None


@dataclass(frozen=True)
class Lead:
    """Our speed over that of the fastest of all peers' methods, on one figure."""

    figure: str  # DECODING, REQUESTS or PREFILL
    prompt_tokens: int | None  # of a long context; None is the default method, on the prompts
    ratio: float
    peer: str
    method: str
    speeds: tuple[float, float] | None  # tokens a second: ours, and theirs
    interval: tuple[float, float] | None  # 95%, of the ratio


@dataclass(frozen=True)
class TrimPoint:
    """The default method with this many rows in the draft's head, on a few of the prompts."""

    rows: int
    chosen: bool  # the bundle's own size
    coverage: float  # of the answers' tokens, by these rows and the conversation's earlier tokens
    draft_bytes: int
    draft_pass_seconds: float
    tokens_a_pass: float
    mbsu: float
    tokens_per_second: float
    headless_mbsu: float  # had the head cost nothing. At the whole head, the ceiling of trimming


@dataclass(frozen=True)
class PeerNote:
    name: str
    description: str | None  # None if it is absent
    absent_because: str | None
    settings: dict[str, str]  # by method: the fastest candidate's
    remarks: list[str] = field(default_factory=list)  # such as what failed, or was not measured


@dataclass(frozen=True)
class Report:
    leads: list[Lead] = field(default_factory=list, kw_only=True)
    device: Device
    workload: Workload
    rows: list[Row]
    pass_costs: list[PassCost]
    trimming: list[TrimPoint]  # empty without a draft whose head can change
    peers: list[PeerNote]
    version: int = VERSION
    early_exit: Tradeoffs | None = None
    long_context: list[LongContext] = field(default_factory=list)


OURS = "edgespec"  # as PassCost.engine


def methods(report: Report) -> list[str]:
    return list(dict.fromkeys(row.method for row in report.rows))


def categories(report: Report) -> list[str]:
    """ALL comes first. A single category is left out, as it would only repeat ALL."""
    names = list(dict.fromkeys(row.category for row in report.rows))
    if ALL not in names:
        return names
    names.remove(ALL)
    return [ALL, *names] if len(names) > 1 else [ALL]


def rows_of(report: Report, category: str = ALL) -> dict[str, Row]:
    """By method."""
    return {row.method: row for row in report.rows if row.category == category}


def engine_of(report: Report, method: str) -> str:
    return next((peer.name for peer in report.peers if method.startswith(f"{peer.name} ")), OURS)


def cost_curves(report: Report) -> dict[tuple[str, int], list[PassCost]]:
    """By engine and context, in order of rows."""
    curves: dict[tuple[str, int], list[PassCost]] = {}
    for cost in report.pass_costs:
        curves.setdefault((cost.engine, cost.context_tokens), []).append(cost)
    return {key: sorted(curve, key=lambda cost: cost.rows) for key, curve in curves.items()}


def ratio(value: float | None, base: float | None) -> float | None:
    """None unless both were measured: one-token answers have a speed of 0."""
    return value / base if value and base else None
