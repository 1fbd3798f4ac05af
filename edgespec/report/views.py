"""Ways to look up a report's figures. Names keep the order in which they first appear."""

from edgespec.report.figures import ALL, PassCost, Report, Row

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
