"""The evaluation: the reference first, then the model, then each peer, on the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.choice import Hardware
from edgespec.bundle.manifest import Bundle
from edgespec.cache import shelf
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf.source import GgufFile
from edgespec.loading import Loading
from edgespec.progress import Progress, silent
from edgespec.prompts import Prompt
from edgespec.report.peers import PeerSetup
from edgespec.report.quality import figures
from edgespec.report.quality.cases import Case, prompt_cases
from edgespec.report.quality.divergence import Reader, by_kind_of_text, score_case
from edgespec.report.quality.llama_quants import Quantisation, measure_quantisation, stored_bytes
from edgespec.report.quality.recall import recall_cases
from edgespec.report.quality.recording import kv_bytes_per_token, reference_records
from edgespec.report.quality.reference import (
    check_same_tokens,
    float_bundle,
    open_reference,
    source_checkpoint,
)
from edgespec.report.quality.store import Record, Store
from edgespec.report.quality.tasks import greedy_reply, score_tasks
from edgespec.report.quality.tradeoffs import Comparison, check_comparison, measure_tradeoffs
from edgespec.runtime.model import Model
from edgespec.sources import Bundled, Source


@dataclass(frozen=True)
class Plan:
    loading: Loading
    prompts: Sequence[Prompt]
    reference: str | None = None
    max_tokens: int = 256
    recall_tokens: int | None = None  # None is the default, or what the context allows
    against: Sequence[Quantisation] = ()
    comparison: Comparison | None = None  # of early exit's settings


@dataclass(frozen=True)
class _Exam:
    """The cases, and what the reference made of them."""

    cases: Sequence[Case]
    records: Sequence[Record]
    store: Store

    @property
    def longest(self) -> int:
        """The case at whose end cache sizes are read: precise entries weigh least there."""
        return max(range(len(self.cases)), key=lambda i: len(self.cases[i].prompt))


def run_evaluation(plan: Plan, progress: Progress = silent) -> figures.Report:
    loading = plan.loading
    named = None if plan.reference is None else open_reference(plan.reference, progress)
    with loading.open(progress) as model:
        hardware = model.hardware
        check_comparison(model, plan.comparison)
        origin = named or source_checkpoint(
            loading.source, model.source.facts, "--reference CHECKPOINT"
        )
        check_same_tokens(model.source, origin)
        checkpoint = origin if isinstance(origin, Checkpoint) else None
        if plan.against and not checkpoint:
            checkpoint = source_checkpoint(
                loading.source, model.source.facts, "--reference CHECKPOINT"
            )
            check_same_tokens(model.source, checkpoint)
        shape = (origin.manifest.target if isinstance(origin, Bundle) else origin).architecture
        context = min(model.context, shape.context)
        recall = recall_cases(model.codec, context, plan.recall_tokens)
        cases = prompt_cases(plan.prompts, model.codec, context, plan.max_tokens) + recall

        reference = origin if isinstance(origin, Bundle) else float_bundle(origin, progress)
        # Whichever backend is judged, the reference runs on the same one.
        usual = hardware if model.backend == "native" else Hardware(threads=loading.threads)
        store = Store(shelf("eval"), reference, usual.choose("bundle").backend)
        records = reference_records(cases, store, reference, model, usual, progress)
        exam = _Exam(cases, records, store)
        measured, tasks = _measure_model(model, exam, progress)
        asked = cases[: len(plan.prompts)]
        tradeoffs = measure_tradeoffs(model, loading, asked, plan.comparison, progress)
    peers = [
        _measure_peer(quantisation, checkpoint, exam, hardware.threads, progress)
        for quantisation in plan.against
        if checkpoint
    ]
    store.prune()
    recall_tokens = max((len(case.prompt) for case in recall), default=0)
    return figures.Report(
        figures.Workload(
            model.backend, loading.kv, len(plan.prompts), plan.max_tokens, recall_tokens
        ),
        measured,
        _contender(Bundled(reference), records[exam.longest].kv_bytes_per_token, {}),
        peers,
        tasks,
        early_exit=tradeoffs,
    )


def _measure_model(
    model: Model, exam: _Exam, progress: Progress
) -> tuple[figures.Contender, list[figures.TaskScore]]:
    scores, answered, kv_bytes = [], [], []
    for case, record in zip(exam.cases, exam.records, strict=True):
        sequence = model.scheduler.idle_sequence()
        scores.append(score_case(sequence, case, record.reply.tokens, exam.store))
        kv_bytes.append(kv_bytes_per_token(sequence.cache))
        if case.measure:
            answered.append((case, greedy_reply(model, case), record.reply))
        progress("Running the model", len(scores) / len(exam.cases))
    divergence = by_kind_of_text(exam.cases, scores)
    return _contender(model.source, kv_bytes[exam.longest], divergence), score_tasks(answered)


def _measure_peer(
    quantisation: Quantisation,
    checkpoint: Checkpoint,
    exam: _Exam,
    threads: int,
    progress: Progress,
) -> figures.Contender:
    def score(reader: Reader, name: str) -> dict[str, figures.Divergence]:
        scores = []
        for case, record in zip(exam.cases, exam.records, strict=True):
            scores.append(score_case(reader, case, record.reply.tokens, exam.store))
            progress(f"Running {name}", len(scores) / len(exam.cases))
        return by_kind_of_text(exam.cases, scores)

    setup = PeerSetup(
        target=checkpoint.name,
        draft=None,
        precision="f16",
        threads=threads,
        context=max(len(case.prompt) + case.max_tokens for case in exam.cases),
        stop_tokens=checkpoint.stop_tokens,
        cache=shelf("peers"),
        notify=lambda message: progress(message, 1),
    )
    return measure_quantisation(quantisation, checkpoint, setup, score, progress)


def _contender(
    source: Source, kv_bytes: float, divergence: dict[str, figures.Divergence]
) -> figures.Contender:
    facts = source.facts
    stored = stored_bytes(source.header) if isinstance(source, GgufFile) else facts.file_bytes
    return figures.Contender(
        facts.source,
        facts.file_bytes,
        facts.pass_bytes(),
        kv_bytes,
        divergence,
        weight_bytes=stored,
    )
