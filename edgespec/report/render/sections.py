"""The facts and tables that the terminal and the page both show."""

from dataclasses import dataclass

from edgespec.report.bench import figures
from edgespec.report.bench.figures import ALL, DEFAULT, PLAIN, Report
from edgespec.report.bench.summary import ratio_interval
from edgespec.report.render.columns import ACCEPTANCE, GROUPS, Column
from edgespec.report.render.printing import Facts, Table
from edgespec.report.render.wording import (
    MISSING,
    counted,
    duration,
    interval,
    number,
    percent,
    size,
    times,
)

_METHODS = {
    PLAIN: "One token a pass, with no speculation.",
    DEFAULT: "The default, with nothing tuned.",
    figures.NAMED: "Speculation forced on, where it can change tokens.",
    figures.NO_DRAFT: "Only the drafters that need no second model.",
    figures.WHOLE_HEAD: "The default, with the draft's whole vocabulary.",
    figures.SAMPLED_PLAIN: "Plain, sampling at the workload's temperature.",
    figures.SAMPLED: "The default, sampling at that temperature.",
}
_BUSY_CORES = 0.25


@dataclass(frozen=True)
class Comparison:
    against: str
    speedup: str
    speeds: str


def setup(report: Report) -> Facts:
    device, work = report.device, report.workload
    kernels = f", {device.kernels} kernels" if device.kernels else ""
    draft_bytes = f", {size(work.draft_bytes)} a pass" if work.draft_bytes else ""
    sampled = f"; sampled methods at temperature {work.temperature:g}" if work.temperature else ""
    answers = f"up to {counted(work.max_tokens, 'new token')}, greedy{sampled}"
    workload = [("Workload", f"{counted(work.prompts, 'prompt')}, {answers}")]
    peak = f"{number((device.int8_peak or 0) / 1e9)} G multiply-adds a second, measured"
    return [
        ("Target", f"{work.target}, {work.weights}, {size(work.target_bytes)} a pass"),
        *([("Draft", f"{work.draft}{draft_bytes}")] if work.draft else []),
        *(workload if work.prompts else []),
        ("CPU", device.cpu),
        ("Backend", f"{device.backend}{kernels}, {counted(device.threads, 'thread')}"),
        ("Bandwidth", f"{size(device.bandwidth)}/s, measured"),
        *([("int8 peak", peak)] if device.int8_peak else []),
        ("Load time", duration(work.load_seconds)),
    ]


def leads(report: Report) -> list[Comparison]:
    """Each one's `against` names its figure and the fastest peer."""
    found = []
    for lead in report.leads:
        where = f" at {counted(lead.prompt_tokens, 'token')}" if lead.prompt_tokens else ""
        details = [" vs ".join(map(number, lead.speeds)) + " tokens/s"] if lead.speeds else []
        details += [_trust(lead.interval)] if lead.interval else []
        label = f"on {lead.figure}{where}, over {lead.method}"
        found.append(Comparison(label, times(lead.ratio), "; ".join(details) or "with prefill"))
    return found


def headline(report: Report) -> list[Comparison]:
    """The default method's decoding against our plain, and each peer's."""
    rows = figures.rows_of(report)
    speeds = {method: row.tokens_per_second for method, row in rows.items()}
    if DEFAULT not in speeds:
        return []
    rivals = {} if rows[DEFAULT].drafted == 0 else {f"{figures.OURS} {PLAIN}": PLAIN}
    rivals |= {f"{peer.name} {PLAIN}": f"{peer.name} {PLAIN}" for peer in report.peers}

    def compared(label: str, method: str) -> Comparison:
        ratio = figures.ratio(speeds[DEFAULT], speeds[method])
        ends = ratio_interval(ratio, rows[DEFAULT].prompt_speeds, rows[method].prompt_speeds)
        both = f"{number(speeds[DEFAULT])} vs {number(speeds[method])} tokens/s"
        return Comparison(label, times(ratio), f"{both}; {_trust(ends)}")

    return [compared(label, method) for label, method in rivals.items() if method in speeds]


def _trust(ends: tuple[float, float] | None) -> str:
    if ends is None:
        return "too few prompts for an interval"
    return f"95% interval {interval(ends)}" + ", so within noise" * (ends[0] <= 1 <= ends[1])


def warnings(report: Report) -> list[str]:
    found, default = [], figures.rows_of(report).get(DEFAULT)
    if default and default.drafted == 0:
        why = (
            ""
            if report.device.backend == "native"
            else ", since on this backend it could change tokens"
        )
        found.append(
            f"There is no gain to measure: the default method did not speculate{why}. "
            "Any difference from plain decoding is noise."
        )
    if (cores := report.device.contended_cores) >= _BUSY_CORES:
        found.append(
            f"The machine was busy: other programs took {cores:.1f} of the cores that this run "
            "needed, so its figures are unreliable."
        )
    if any(each.resumed for each in report.long_context):
        found.append("Some long-context readings are from an earlier run that was interrupted.")
    return found


def column_groups(report: Report) -> list[list[Column]]:
    unused = "" if report.workload.draft else "draft_passes_a_round"
    return [[column for column in group if column.field != unused] for group in GROUPS]


def method_facts(report: Report) -> Facts:
    return [(method, _METHODS[method]) for method in figures.methods(report) if method in _METHODS]


def category_title(category: str) -> str:
    return "All categories" if category == ALL else category


def method_tables(report: Report, category: str) -> list[Table]:
    """Speeds, and then what the passes cost."""
    rows, title = figures.rows_of(report, category).values(), category_title(category)
    return [
        Table(
            heading,
            ["Method", *(column.heading for column in columns)],
            [[row.method, *(column.cell(row) for column in columns)] for row in rows],
        )
        for heading, columns in zip((title, f"{title}: passes"), column_groups(report), strict=True)
    ]


def acceptance_table(report: Report, category: str, deepest: int | None = None) -> Table:
    cells = {
        method: [
            f"{share:.0%} of {passes:,}"
            for share, passes in zip(
                row.acceptance_by_depth, row.passes_by_depth or (), strict=False
            )
        ][:deepest]
        for method, row in figures.rows_of(report, category).items()
        if row.acceptance_by_depth
    }
    depths = max(map(len, cells.values()), default=0)
    return Table(
        ACCEPTANCE,
        ["Method", *map(str, range(1, depths + 1))],
        [[name, *row, *[MISSING] * (depths - len(row))] for name, row in cells.items()],
    )


def pass_cost_tables(report: Report) -> list[Table]:
    """One for each length of context."""
    curves, tables = figures.cost_curves(report), []
    for context in sorted({context for _, context in curves}):
        costs = {
            engine: {cost.rows: cost for cost in curve}
            for (engine, length), curve in curves.items()
            if length == context
        }
        headings = ["Rows"]
        for engine in costs:
            headings += [engine, "Over 1 row", "Of int8 peak"]
            headings += ["Over edgespec"] * (engine != figures.OURS)
        counts = sorted({rows for curve in costs.values() for rows in curve})
        title = f"Time of a pass, with {counted(context, 'token')} of context"
        tables.append(Table(title, headings, [_pass_cost_row(costs, n) for n in counts]))
    return tables


def _pass_cost_row(costs: dict[str, dict[int, figures.PassCost]], rows: int) -> list[str]:
    def seconds(engine: str, rows: int) -> float | None:
        cost = costs.get(engine, {}).get(rows)
        return cost.seconds if cost else None

    cells = [str(rows)]
    for engine, curve in costs.items():
        taken = seconds(engine, rows)
        cells += [
            duration(taken) if taken else MISSING,
            times(figures.ratio(taken, seconds(engine, 1))),
            _share(curve[rows].peak_share if rows in curve else None),
        ]
        if engine != figures.OURS:
            cells.append(times(figures.ratio(taken, seconds(figures.OURS, rows))))
    return cells


def long_context_tables(report: Report) -> list[Table]:
    """One for each length."""
    tables = []
    for length in dict.fromkeys(each.prompt_tokens for each in report.long_context):
        found = [each for each in report.long_context if each.prompt_tokens == length]
        rows = [
            [
                name,
                number(each.prompt_tokens_per_second),
                _share(each.prefill_peak_share),
                number(each.tokens_per_second),
                str(each.repeats),
            ]
            for name, each in _numbered(found)
        ]
        headings = ["Engine", "Prefill tokens/s", "Of int8 peak", "Decoding tokens/s", "Runs"]
        tables.append(Table(f"A prompt of {counted(length, 'token')}", headings, rows))
    return tables


def _numbered(found: list[figures.LongContext]) -> list[tuple[str, figures.LongContext]]:
    """A peer runs at two settings where no one setting is its fastest on both figures."""
    engines = [each.engine for each in found]
    return [
        (f"{name} ({engines[: i + 1].count(name)})" if engines.count(name) > 1 else name, found[i])
        for i, name in enumerate(engines)
    ]


def _share(share: float | None) -> str:
    return MISSING if share is None else percent(share)


def trimming_table(report: Report) -> Table:
    points, rows = sorted(report.trimming, key=lambda point: point.rows), []

    def gain(mbsu: float) -> str:
        return f"{mbsu / points[-1].mbsu - 1:+.1%}" if points[-1].mbsu else ""

    for point in points:
        name = f"{point.rows:,}{' (chosen)' if point.chosen else ''}"
        cost = [size(point.draft_bytes), duration(point.draft_pass_seconds)]
        speed = [times(point.mbsu), gain(point.mbsu), number(point.tokens_per_second)]
        rows.append([name, percent(point.coverage), *cost, number(point.tokens_a_pass), *speed])
    if points:
        ceiling = points[-1].headless_mbsu
        rows.append(["Ceiling", "", "", "", "", times(ceiling), gain(ceiling), ""])
    headings = ["Head rows", "Coverage", "Draft bytes", "Draft pass", "Tokens a pass", "MBSU"]
    return Table("Trimming the draft's head", [*headings, "Gain", "Tokens/s"], rows)


def peer_facts(report: Report) -> Facts:
    facts: Facts = []
    for peer in report.peers:
        absence = f"absent: {peer.absent_because}" if peer.absent_because else "absent"
        facts.append((peer.name, absence if peer.description is None else peer.description))
        for method, settings in peer.settings.items():
            facts.append((f"{peer.name} {method.removeprefix(f'{peer.name} ')}", settings))
        own = [each for each in report.long_context if each.engine == peer.name]
        for length in dict.fromkeys(each.prompt_tokens for each in own):
            found = _numbered([each for each in own if each.prompt_tokens == length])
            facts += [(f"{name} at {length:,}", each.settings) for name, each in found]
        facts += [(f"{peer.name} note", remark) for remark in peer.remarks]
    return facts
