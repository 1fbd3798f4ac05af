"""Opens a bundle on a provider. The first use finds the graph and the shapes that suit it."""

import contextlib
import logging
from dataclasses import asdict, dataclass, replace
from functools import cache

from edgespec.backends.contract import Logits
from edgespec.backends.onnx import providers
from edgespec.backends.onnx.agreement import check_agreement, holds_its_bits, probe
from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs, fixed_shapes
from edgespec.backends.onnx.padded import PaddedBackend, Shapes
from edgespec.backends.onnx.placement import Placement, placement
from edgespec.backends.records import Record
from edgespec.backends.timing import step_seconds
from edgespec.bundle import graph_names as names
from edgespec.errors import EdgespecError, UsageError

# The tokens that the free drafters gain in a step of so many rows: SmolLM2-1.7B's, on eight
# built-in prompts. The last is extrapolated.
TOKENS_A_STEP = {1: 1.0, 2: 1.14, 4: 1.25, 8: 1.31, 16: 1.34}
_HOPELESS = 0.7  # of the best speed so far: more rows will not make up for it

_log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Findings:
    shapes: Shapes
    placement: Placement
    logit_error: float  # against the CPU's, as a share of their spread

    def describe(self) -> str:
        return (
            f"the {self.shapes.graph} graph, in steps of {self.shapes.step_rows} rows: "
            f"{self.placement.describe()}; logits within {self.logit_error:.2%} of the CPU's"
        )


def open_padded(
    graphs: Graphs,
    context: int,
    step_rows: int | None = None,
    *,
    afresh: bool = False,
    only_prefill: bool = False,
) -> tuple[PaddedBackend, Findings]:
    model, files = graphs.model, graphs.bundle.manifest.files
    stored = [files[name] for name in (model.weights, *model.graphs.values()) if name in files]
    record = Record(stored, context, step_rows, only_prefill, providers.identity(graphs.provider))
    if findings := None if afresh else _recalled(record):
        backend = PaddedBackend(graphs, findings.shapes, context)
    else:
        backend, findings = _examine(graphs, context, step_rows, only_prefill)
        if not afresh and backend.provider != providers.CPU.name:
            _log.warning("%s runs %s", model.source, findings.describe())
            record.write(asdict(findings))
    backend.weight_share = findings.placement.weight_share
    backend.batch_invariant = not only_prefill and holds_its_bits(
        backend, model.architecture.vocabulary
    )
    return backend, findings


def _recalled(record: Record) -> Findings | None:
    try:
        found = record.read()
        return Findings(
            Shapes(**found["shapes"]), Placement(**found["placement"]), found["logit_error"]
        )
    except (KeyError, TypeError):
        return None


def _examine(
    graphs: Graphs, context: int, step_rows: int | None, only_prefill: bool
) -> tuple[PaddedBackend, Findings]:
    """The first graph that the provider takes, and runs as the CPU does."""
    vocabulary, refusals = graphs.model.architecture.vocabulary, []

    @cache
    def expected(context: int) -> Logits:
        reference = OnnxBackend(replace(graphs, provider=providers.CPU), context, names.PLAIN)
        with contextlib.closing(reference):
            return probe(reference, vocabulary)

    def checked(backend: PaddedBackend) -> float:
        if backend.provider == providers.CPU.name:
            return 0.0
        found = probe(backend, vocabulary)
        return check_agreement(found, expected(backend.context), backend.provider)

    for graph in graphs.padded_kinds():
        steps, prompts = _row_counts(graphs, graph, step_rows)
        for prompt_rows in prompts:
            steps = (prompt_rows,) if only_prefill else steps
            try:
                with contextlib.ExitStack() as closing:
                    backend = PaddedBackend(graphs, Shapes(graph, steps[0], prompt_rows), context)
                    closing.callback(backend.close)
                    placed = placement(backend.session, graphs.provider, graphs.model.tensors)
                    error = checked(backend)
                    backend.set_step_rows(_best_rows(backend, steps, vocabulary))
                    error = error if backend.step_rows == steps[0] else checked(backend)
                    closing.pop_all()
                return backend, Findings(
                    Shapes(graph, backend.step_rows, prompt_rows), placed, error
                )
            except EdgespecError as refusal:
                _log.info("not the %s graph: %s", graph, refusal)
                refusals.append(refusal)
    raise refusals[-1]


def _row_counts(
    graphs: Graphs, graph: str, step_rows: int | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those to try for a step, and for a prefill's pass."""
    provider, asked = graphs.provider, (step_rows,) if step_rows else ()
    if graph == names.FIXED:
        rows = fixed_shapes(graphs.model)[0]
        if step_rows and step_rows not in rows:
            raise UsageError(f"step_rows must be one of the bundle's fixed rows, {list(rows)}")
        return asked or rows, rows[-1:]
    if provider.fixed_rows:  # each further shape is a compilation, and a copy of the weights
        return asked or (provider.fixed_rows,), asked or (provider.fixed_rows,)
    return asked or tuple(TOKENS_A_STEP), provider.prompt_rows


def _best_rows(backend: PaddedBackend, counts: tuple[int, ...], vocabulary: int) -> int:
    """Padding is nearly free on a large GPU, and dear on a CPU."""
    if len(counts) == 1:
        return counts[0]
    speeds = {}
    for rows in counts:
        backend.set_step_rows(rows)
        gain = max(tokens for most, tokens in TOKENS_A_STEP.items() if most <= rows)
        speeds[rows] = (gain if holds_its_bits(backend, vocabulary) else 1) / step_seconds(backend)
        if speeds[rows] < _HOPELESS * max(speeds.values()):
            break
    return max(speeds, key=speeds.__getitem__)
