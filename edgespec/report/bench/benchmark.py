"""The benchmark: its parts in order, and the report that they make."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from edgespec.backends.native.extension import chosen_kernels
from edgespec.cache import shelf
from edgespec.device import cpu_name
from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import Checkpoint, open_checkpoint
from edgespec.loading import Loading
from edgespec.progress import Progress
from edgespec.prompts import Prompt, builtin_prompts, even_sample
from edgespec.report.bandwidth import memory_bandwidth
from edgespec.report.bench import figures, long_context
from edgespec.report.bench.contest import contenders, interleave
from edgespec.report.bench.leads import leads
from edgespec.report.bench.memory import measure_memory
from edgespec.report.bench.passes import CONTEXT_TOKENS, ROWS, measure_passes, sweep_head_sizes
from edgespec.report.bench.rivals import Rival, notes, open_rival
from edgespec.report.bench.summary import Case, summarize, watch_contention, with_peak_shares
from edgespec.report.bench.texts import long_prompt, tuning_texts
from edgespec.report.bench.trials import Runner
from edgespec.report.peak import int8_peak
from edgespec.report.peers import Asked, PeerSetup
from edgespec.report.peers.contract import PRECISIONS
from edgespec.report.quality.cases import encode, prompt_cases
from edgespec.report.quality.reference import source_checkpoint
from edgespec.report.quality.tradeoffs import Comparison, check_comparison, measure_tradeoffs
from edgespec.runtime.model import Model
from edgespec.sources import DraftHead

PARTS = ("prompts", "passes", "head-sizes", "early-exit", "long-context")
_BUILTIN_LIMIT = 12
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Plan:
    loading: Loading
    prompts: Sequence[Prompt] | None = None  # by default, the built-in ones that fit the context
    limit: int | None = None
    max_tokens: int = 128
    temperature: float = 0.0  # above 0, adds the sampled methods
    against: Sequence[Asked] = ()
    checkpoint: str | None = None  # for the peers, where the bundle's record of it is not enough
    pass_context: int = CONTEXT_TOKENS
    comparison: Comparison | None = None  # of early exit's settings
    long_context: Sequence[int] | None = ()  # None is the default length, if that fits
    parts: Collection[str] = PARTS


def run_benchmark(plan: Plan, progress: Progress) -> figures.Report:
    with plan.loading.open(progress) as model, contextlib.ExitStack() as closing:
        report = _run(plan, model, closing, progress)
    return replace(report, leads=leads(report))


def _run(
    plan: Plan, model: Model, closing: contextlib.ExitStack, progress: Progress
) -> figures.Report:
    runner, target, threads = Runner(model), model.source.facts, model.hardware.threads
    check_comparison(model, plan.comparison if "early-exit" in plan.parts else None)
    prompts = _prompts(model, plan) if {*plan.parts} - {"passes", "long-context"} else []
    cases = [_case(model, prompt, number) for number, prompt in enumerate(prompts, 1)]
    answered = cases if "prompts" in plan.parts else []
    asked_lengths = plan.long_context if "long-context" in plan.parts else ()
    if asked_lengths is None and {*plan.parts} == {"long-context"}:
        asked_lengths = [long_context.DEFAULT_TOKENS]  # so that it is an error if it does not fit
    lengths = long_context.fitting_lengths(asked_lengths, model.context)
    long_prompts = [long_prompt(model.codec, length) for length in lengths]
    texts = tuning_texts(model.codec, model.context)  # nothing is tuned on what is measured

    progress("Measuring memory", 0)
    load_seconds, peak_memory = measure_memory(plan.loading, answered, plan.max_tokens)
    bandwidth, peak = memory_bandwidth(threads), int8_peak(threads)
    progress("Measuring memory", 1)
    given = [*texts.trials, *texts.questions, *long_prompts, *(case.prompt for case in answered)]
    setup = _peer_setup(plan, model, given, progress) if plan.against else None
    opened = [open_rival(asked, setup, texts, progress) for asked in plan.against if setup]
    rivals = [each for each in opened if isinstance(each, Rival)]
    for rival in rivals:
        closing.callback(rival.peer.unload)
        if answered:
            rival.choose_methods()
    runner.answer(texts.questions[1], _WARM_UP_TOKENS)

    contention, series = watch_contention(threads), {}
    if answered:
        entered = contenders(runner, plan.temperature, rivals)
        series = interleave(entered, answered, plan.max_tokens, progress)
    contended_cores = contention() if answered else 0.0
    _unload(rivals)
    pass_costs, trimming, tradeoffs = [], [], None
    if "passes" in plan.parts:
        pass_costs = measure_passes(
            model.scheduler.idle_sequence(),
            {rival.peer.name: rival.peer for rival in rivals},
            plan.pass_context,
            partial(progress, "Timing passes"),
        )
        _unload(rivals)
    if "head-sizes" in plan.parts and runner.can_trim:
        timings = series[figures.PLAIN].timings if series else None
        timings = timings or [runner.answer(case.prompt, plan.max_tokens) for case in cases]
        answers, shown = [each.tokens for each in timings], partial(progress, "Trimming the draft")
        trimming = sweep_head_sizes(runner, cases, answers, plan.max_tokens, shown)
    if "early-exit" in plan.parts:
        asked = [prompt for prompt in prompts if prompt.messages is not None]
        graded = prompt_cases(asked, model.codec, model.context, plan.max_tokens) if asked else []
        tradeoffs = measure_tradeoffs(model, plan.loading, graded, plan.comparison, progress)
    long_readings = []
    if long_prompts:  # last, since only this part can be resumed
        contention = watch_contention(threads)
        long_readings = long_context.measure(model, plan.loading, rivals, long_prompts, progress)
        contended_cores = max(contended_cores, contention())

    bandwidth = max(bandwidth, memory_bandwidth(threads))
    peak = peak and max(peak, int8_peak(threads) or 0)
    backend, draft = model.target.name, model.draft_source.facts if model.draft_source else None
    kernels = chosen_kernels() if backend == "native" else None
    report = figures.Report(
        figures.Device(cpu_name(), backend, kernels, threads, bandwidth, contended_cores, peak),
        figures.Workload(
            target=target.source,
            draft=draft.source if draft else None,
            weights=target.precision,
            prompts=len(answered),
            max_tokens=plan.max_tokens,
            temperature=plan.temperature or None,
            target_bytes=target.pass_bytes(),
            target_weights=target.body_weights + target.vocabulary * target.hidden,
            draft_bytes=draft.pass_bytes(runner.own_head_rows) if draft else None,
            load_seconds=load_seconds,
            body_weights=target.body_weights,
        ),
        summarize(
            answered,
            series,
            target_bytes=target.pass_bytes(),
            bandwidth=bandwidth,
            peak_memory=peak_memory,
        ),
        pass_costs,
        trimming,
        notes(opened),
        early_exit=tradeoffs,
        long_context=long_readings,
    )
    return with_peak_shares(report)


def _unload(rivals: Sequence[Rival]) -> None:
    for rival in rivals:
        rival.peer.unload()


def _prompts(model: Model, plan: Plan) -> Sequence[Prompt]:
    prompts, limit = plan.prompts, plan.limit
    if prompts is None:
        room, builtin = model.context - 2, builtin_prompts("benchmark")
        prompts = [
            prompt for prompt in builtin if len(encode(model.codec, prompt)) <= room
        ] or builtin
        limit = _BUILTIN_LIMIT if limit is None else limit
    return even_sample(prompts, limit)


def _case(model: Model, prompt: Prompt, number: int) -> Case:
    tokens, context = encode(model.codec, prompt), model.context
    if len(tokens) >= context:
        raise UsageError(
            f"prompt {number} has {len(tokens)} tokens, but the context holds {context}"
        )
    return Case("general" if prompt.category == figures.ALL else prompt.category, tokens)


def _peer_setup(
    plan: Plan, model: Model, prompts: list[list[int]], progress: Progress
) -> PeerSetup:
    @cache
    def checkpoint(role: str) -> Checkpoint:
        if role == "draft" and draft:
            return source_checkpoint(plan.loading.draft, draft.facts, "--draft CHECKPOINT")
        if plan.checkpoint:
            return open_checkpoint(plan.checkpoint)
        return source_checkpoint(plan.loading.source, model.source.facts, "--checkpoint DIR")

    longest = max(*map(len, prompts), plan.pass_context) + max(plan.max_tokens, 64) + ROWS[-1]
    draft, precision = model.draft_source, model.source.facts.precision
    return PeerSetup(
        target="target",
        draft="draft" if draft and not isinstance(draft, DraftHead) else None,
        precision="f16" if precision == "f32" else precision if precision in PRECISIONS else "int4",
        threads=model.hardware.threads,
        context=min(longest, model.context),
        stop_tokens=model.codec.stop_tokens,
        cache=shelf("peers"),
        notify=lambda message: progress(message, 1),
        checkpoint=checkpoint,
    )
