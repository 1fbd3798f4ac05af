"""The benchmark. Every method answers each prompt in turn, so that all meet the same machine."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from edgespec.backends.native.extension import chosen_kernels
from edgespec.cache import shelf
from edgespec.device import cpu_name
from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import Checkpoint, open_checkpoint
from edgespec.loading import Loading
from edgespec.progress import Progress
from edgespec.prompts import Prompt, builtin_prompts, even_sample
from edgespec.report.bandwidth import memory_bandwidth
from edgespec.report.bench import figures
from edgespec.report.bench.memory import measure_memory
from edgespec.report.bench.passes import CONTEXT_TOKENS, ROWS, measure_passes, sweep_head_sizes
from edgespec.report.bench.rivals import Rival, open_rival
from edgespec.report.bench.summary import Case, Series, summarize, watch_contention
from edgespec.report.bench.trials import Runner
from edgespec.report.peers import PeerSetup
from edgespec.report.peers.contract import PRECISIONS, Timing
from edgespec.report.quality.cases import encode, prompt_cases
from edgespec.report.quality.reference import source_checkpoint
from edgespec.report.quality.tradeoffs import Comparison, check_comparison, measure_tradeoffs
from edgespec.runtime.model import Model

_BUILTIN_LIMIT = 12
_TUNING_PROMPTS = 4
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Plan:
    loading: Loading
    prompts: Sequence[Prompt] | None = None  # by default, the built-in ones that fit the context
    limit: int | None = None
    max_tokens: int = 128
    temperature: float = 0.0  # above 0, adds the sampled methods
    against: Sequence[str] = ()
    checkpoint: str | None = None  # for the peers, where the bundle's record of it is not enough
    pass_context: int = CONTEXT_TOKENS
    comparison: Comparison | None = None  # of early exit's settings


@dataclass(frozen=True)
class _Contender:
    answer: Callable[[Sequence[int], int], Timing]
    baseline: str = figures.PLAIN
    twin: str = figures.PLAIN


def run_benchmark(plan: Plan, progress: Progress) -> figures.Report:
    loading = plan.loading
    model = loading.open(progress)
    hardware, backend = model.hardware, model.target.name
    with contextlib.ExitStack() as closing:
        closing.callback(model.close)
        runner, target = Runner(model), model.source.facts
        check_comparison(model, plan.comparison)
        prompts = _prompts(model, plan)
        cases = [_case(model, prompt, number) for number, prompt in enumerate(prompts, 1)]
        # Nothing is tuned or warmed on the prompts that are measured.
        room = model.context // 2
        tuning = [
            encode(model.codec, prompt)[-room:]
            for prompt in even_sample(builtin_prompts("calibration"), _TUNING_PROMPTS)
        ]
        progress("Measuring memory", 0)
        load_seconds, peak_memory = measure_memory(loading, cases, plan.max_tokens)
        bandwidth = memory_bandwidth(hardware.threads)
        progress("Measuring memory", 1)
        setup = partial(_peer_setup, plan, model, [*tuning, *(c.prompt for c in cases)], progress)
        rivals = [
            open_rival(name, setup(), tuning, closing, partial(progress, f"Tuning {name}"))
            for name in plan.against
        ]
        runner.answer(tuning[0], _WARM_UP_TOKENS)
        contention = watch_contention(hardware.threads)
        series = _interleave(_contenders(runner, plan, rivals), cases, plan.max_tokens, progress)
        contended_cores = contention()
        peers = {rival.note.name: rival.peer for rival in rivals if rival.peer}
        pass_costs = measure_passes(
            model.scheduler.idle_sequence(),
            peers,
            plan.pass_context,
            partial(progress, "Timing passes"),
        )
        answers = [timing.tokens for timing in series[figures.PLAIN].timings]
        trimming = sweep_head_sizes(
            runner, cases, answers, plan.max_tokens, partial(progress, "Trimming the draft")
        )
        asked = [prompt for prompt in prompts if prompt.messages is not None]
        graded = prompt_cases(asked, model.codec, model.context, plan.max_tokens) if asked else []
        tradeoffs = measure_tradeoffs(model, loading, graded, plan.comparison, progress)
    bandwidth = max(bandwidth, memory_bandwidth(hardware.threads))
    draft = model.draft_source.facts if model.draft_source else None
    kernels = chosen_kernels() if backend == "native" else None
    return figures.Report(
        figures.Device(cpu_name(), backend, kernels, hardware.threads, bandwidth, contended_cores),
        figures.Workload(
            target=target.source,
            draft=draft.source if draft else None,
            weights=target.precision,
            prompts=len(cases),
            max_tokens=plan.max_tokens,
            temperature=plan.temperature or None,
            target_bytes=target.pass_bytes(),
            target_weights=target.body_weights + target.vocabulary * target.hidden,
            draft_bytes=draft.pass_bytes(runner.own_head_rows) if draft else None,
            load_seconds=load_seconds,
        ),
        summarize(
            cases,
            series,
            target_bytes=target.pass_bytes(),
            bandwidth=bandwidth,
            peak_memory=peak_memory,
        ),
        pass_costs,
        trimming,
        [rival.note for rival in rivals],
        early_exit=tradeoffs,
    )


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
        draft="draft" if draft else None,
        precision="f16" if precision == "f32" else precision if precision in PRECISIONS else "int4",
        threads=model.hardware.threads,
        context=min(longest, model.context),
        stop_tokens=model.codec.stop_tokens,
        cache=shelf("peers"),
        notify=lambda message: progress(message, 1),
        checkpoint=checkpoint,
    )


def _contenders(runner: Runner, plan: Plan, rivals: Sequence[Rival]) -> dict[str, _Contender]:
    contenders = {
        figures.PLAIN: _Contender(partial(runner.answer, speculate="off")),
        figures.DEFAULT: _Contender(runner.answer),
    }
    if not runner.model.target.batch_invariant:  # where the default does not speculate
        named = "draft,suffix,recycle" if runner.model.speculation.draft else "suffix,recycle"
        contenders[figures.NAMED] = _Contender(partial(runner.answer, speculate=named))
    if runner.model.speculation.draft:
        contenders[figures.NO_DRAFT] = _Contender(
            partial(runner.answer, speculate="suffix,recycle")
        )
    if runner.can_trim and runner.own_head_rows:
        contenders[figures.WHOLE_HEAD] = _Contender(partial(runner.answer, head_rows=0))
    if plan.temperature:
        for name, speculate in ((figures.SAMPLED_PLAIN, "off"), (figures.SAMPLED, "auto")):
            answer = partial(runner.answer, speculate=speculate, temperature=plan.temperature)
            contenders[name] = _Contender(answer, figures.SAMPLED_PLAIN, figures.SAMPLED_PLAIN)
    for method in (method for rival in rivals for method in rival.methods):
        twin = f"{method.engine} plain"
        contenders[f"{method.engine} {method.name}"] = _Contender(method.answer, twin=twin)
    return contenders


def _interleave(
    contenders: dict[str, _Contender], cases: Sequence[Case], max_tokens: int, progress: Progress
) -> dict[str, Series]:
    series = {name: Series([], each.baseline, each.twin) for name, each in contenders.items()}
    names = list(contenders)
    for turn, case in enumerate(cases):
        first = turn % len(names)  # no method always follows the same one
        order = names[first:] + names[:first]
        for done, name in enumerate(order[::-1] if turn % 2 else order, 1):
            series[name].timings.append(contenders[name].answer(case.prompt, max_tokens))
            progress("Decoding", (turn + done / len(names)) / len(cases))
    return series
