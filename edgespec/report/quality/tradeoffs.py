"""Speed against quality, across the settings of the lossy modes."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgespec.backends.contract import Logits, SkipsLayers
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.early_exit.losses import answer_logits
from edgespec.loading import Loading
from edgespec.progress import Progress
from edgespec.report.quality.cases import Case
from edgespec.report.quality.divergence import Scores, compare, summarize
from edgespec.report.quality.figures import (
    LOSSLESS,
    NEAR_TIES,
    PLAIN,
    SMALLER,
    Tradeoff,
    Tradeoffs,
    bootstrap,
)
from edgespec.report.quality.store import Reply
from edgespec.report.quality.tasks import score_tasks
from edgespec.runtime.early_exit import (
    Depths,
    EarlyExitSetting,
    LoRADrop,
    SkipDecode,
    method_of,
    parse_early_exit,
    spell,
)
from edgespec.runtime.model import Model
from edgespec.runtime.results import Result
from edgespec.runtime.settings import Settings
from edgespec.sources import Bundled, first_different_token

_USUAL = (
    *(SkipDecode(1.05), SkipDecode(), SkipDecode(1.5), SkipDecode(2)),
    *(LoRADrop(speedup=1.05), LoRADrop(), LoRADrop(speedup=1.3)),
)
_USUAL_SHARES = 0.5, 0.1
_FEW_PROMPTS = 4
_COMPARED_ROWS = 32
_STAGE = "Comparing the lossy modes"


@dataclass(frozen=True)
class Comparison:
    settings: Sequence[EarlyExitSetting] = ()  # by default, the usual ones that the model has
    every_prompt: bool = False  # or only a few short ones
    smaller: str | None = None  # by default, the draft
    shares: Sequence[float] | None = None  # for near-ties. By default, the usual ones with the rest
    skips_layers: bool = True

    @property
    def insisted_on(self) -> bool:
        """If not, a model that cannot skip layers goes without it."""
        return self.skips_layers and (self.every_prompt or self.smaller is not None)

    def chosen(self, depths: Depths) -> Sequence[EarlyExitSetting]:
        if self.settings or (self.insisted_on and not depths.found):
            return self.settings or [SkipDecode()]  # which will say what the bundle lacks
        found = depths.found
        return [
            setting
            for setting in _USUAL
            if found
            and (found.adapters or isinstance(setting, SkipDecode))
            and (setting.speedup or 1) <= depths.reach(setting)
        ]


def parse_comparison(
    names: Sequence[str] | None, smaller: str | None, shares: Sequence[float] | None = None
) -> Comparison | None:
    """From each `--early-exit`: `off`, `all`, or a setting."""
    names, shares = list(dict.fromkeys(names or ())), list(dict.fromkeys(shares or ()))
    if {"off", "all"} & set(names) and len(names) > 1:
        raise UsageError("--early-exit off and --early-exit all each stand alone")
    for share in shares:
        Settings(near_ties=share)  # which checks it
    if shares and names in ([], ["off"]):
        return Comparison((), True, smaller, shares, skips_layers=False)
    if names == ["off"]:
        return None
    settings = [each for name in names if name != "all" and (each := parse_early_exit(name))]
    return Comparison(settings, bool(names), smaller, shares if shares or settings else None)


@dataclass
class _Entrant:
    name: str
    method: str
    model: Model
    setting: EarlyExitSetting | None = None
    share: float | None = None
    results: list[Result] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    kv_bytes: list[int] = field(default_factory=list)

    def answer(self, case: Case) -> None:
        model = self.model
        model.warned_of.update(
            filter(None, [self.setting, self.share])
        )  # the report shows the loss
        if speculates := self.method in (LOSSLESS, SMALLER, NEAR_TIES):
            model.reset()
        self.results.append(
            model.generate(
                case.prompt,
                raw=True,
                max_tokens=case.max_tokens,
                speculate="auto" if speculates else "off",
                early_exit=self.setting,
                near_ties=self.share,
            )
        )

    def read(self, case: Case, answer: Sequence[int]) -> Logits:
        """The first token comes from the prompt's pass, which skips nothing, so it is left out."""
        depths, start = self.model.depths, len(case.prompt)
        schedule = depths.schedule(self.setting, start) if depths and self.setting else None
        sequence = self.model.scheduler.idle_sequence()
        logits = answer_logits(sequence, [*case.prompt, *answer[:-1]], start, schedule)
        self.kv_bytes.append(sequence.cache.kv_bytes)
        return logits


def check_comparison(model: Model, comparison: Comparison | None) -> None:
    """Before the long work, raises what keeps a comparison that was asked for from running."""
    if comparison and comparison.insisted_on:
        model.find_layers_to_skip()
        if (depths := model.depths) is None:
            raise EdgespecError(
                f"{model.source.facts.source} cannot skip layers: export it as a bundle"
            )
        for setting in comparison.chosen(depths):
            depths.schedule(setting, 1)


def measure_tradeoffs(
    model: Model,
    loading: Loading,
    cases: Sequence[Case],
    comparison: Comparison | None,
    progress: Progress,
) -> Tradeoffs | None:
    cases = [case for case in cases if case.max_tokens > 1]
    if not (comparison and cases):
        return None
    settings, shares = _skipping(model, comparison), comparison.shares
    if not (settings or shares):
        return None
    if not comparison.every_prompt:
        cases = sorted(cases, key=lambda case: len(case.prompt))[:_FEW_PROMPTS]
    entrants = [_Entrant(name, name, model) for name in (PLAIN, LOSSLESS)]
    entrants += [_Entrant(spell(each), method_of(each), model, each) for each in settings]
    entrants += [
        _Entrant(f"{NEAR_TIES}:share={share:g}", NEAR_TIES, model, share=share)
        for share in (_USUAL_SHARES if shares is None else shares)
    ]
    with contextlib.ExitStack() as closing:
        if smaller := _open_smaller(model, loading, comparison.smaller, progress):
            closing.callback(smaller.close)
            if all(len(c.prompt) + c.max_tokens <= smaller.context for c in cases):
                entrants.append(_Entrant(smaller.name, SMALLER, smaller))
        _run(entrants, cases, lambda share: progress(_STAGE, share))
    if not entrants[0].scores:
        return None  # every answer ended at its first token
    points = [_point(entrant, entrants[0], cases, model.depths) for entrant in entrants]
    return Tradeoffs(len(cases), sum(map(len, entrants[0].scores)), points)


def _skipping(model: Model, comparison: Comparison) -> Sequence[EarlyExitSetting]:
    """Those of early exit's settings that can run."""
    depths, backend = model.depths, model.target
    if not (comparison.skips_layers and depths and isinstance(backend, SkipsLayers)):
        return ()
    try:
        if settings := comparison.chosen(depths):
            backend.prepare_skipping()
    except EdgespecError:
        if comparison.insisted_on:
            raise
        return ()
    return settings


def _open_smaller(
    model: Model, loading: Loading, name: str | None, progress: Progress
) -> Model | None:
    if name is not None:
        smaller = dataclasses.replace(loading, source=name, draft=None, context=None).open(progress)
        if (token := first_different_token(model.source, smaller.source)) is not None:
            smaller.close()
            raise EdgespecError(
                f"{smaller.name} cannot be compared with {model.name}: "
                f"their tokenizers differ at token {token}"
            )
        return smaller
    if not (draft := model.draft_source) or first_different_token(model.source, draft) is not None:
        return None
    if isinstance(draft, Bundled) and (model.backend == "native" or not draft.facts.trimmed_rows):
        return Model(draft.untrimmed(), model.hardware)
    return None


def _run(
    entrants: list[_Entrant], cases: Sequence[Case], progress: Callable[[float], None]
) -> None:
    for turn, case in enumerate(cases):
        first = turn % len(entrants)  # no setting always follows the same one
        order = entrants[first:] + entrants[:first]
        for done, entrant in enumerate(order[::-1] if turn % 2 else order):
            progress((turn + done / len(order)) / len(cases))
            entrant.answer(case)
        if len(answer := entrants[0].results[-1].tokens) < 2:
            continue
        wanted = entrants[0].read(case, answer)
        for entrant in entrants:
            # On native, speculation is known to change nothing. Elsewhere it only rounds otherwise.
            is_exact = entrant.method in (PLAIN, LOSSLESS, NEAR_TIES)
            found = wanted if is_exact else entrant.read(case, answer)
            entrant.scores.append(_compare(wanted, found))
    progress(1)


def _compare(wanted: Logits, found: Logits) -> Scores:
    width = min(wanted.shape[1], found.shape[1])  # heads may be padded differently
    parts = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(wanted), _COMPARED_ROWS))
    pairs = ((wanted[rows, :width], found[rows, :width]) for rows in parts)
    return np.concatenate([compare(a, b, [0] * len(a)) for a, b in pairs])


def _point(
    entrant: _Entrant, plain: _Entrant, cases: Sequence[Case], depths: Depths | None
) -> Tradeoff:
    # Each answer's tokens are priced at plain decoding's speed after the same prompt.
    timed = [
        (ours.stats, theirs.stats)
        for ours, theirs in zip(entrant.results, plain.results, strict=True)
        if ours.stats.decode_seconds and theirs.stats.decode_seconds
    ]
    seconds = sum(ours.decode_seconds for ours, _ in timed) or np.inf
    tokens = sum(ours.generated_tokens - 1 for ours, _ in timed)
    worth = sum((ours.generated_tokens - 1) / theirs.tokens_per_second for ours, theirs in timed)
    predicted = kv_saved = None
    if depths and entrant.setting and (schedule := depths.schedule(entrant.setting, 1)):
        positions = [p for ours, _ in timed for p in range(1, ours.generated_tokens)]
        predicted = depths.speedup(schedule.steps(positions))
        read = [result.stats for result in plain.results if len(result.tokens) > 1]
        answers = sum(
            size * (s.generated_tokens - 1) / (s.prompt_tokens + s.generated_tokens - 1)
            for size, s in zip(plain.kv_bytes, read, strict=True)
        )
        kv_saved = (sum(plain.kv_bytes) - sum(entrant.kv_bytes)) / answers
    divergence = summarize(entrant.scores)
    agreement = divergence.agreement
    if entrant.share:
        counts = [max(len(result.tokens) - 1, 1) for result in entrant.results]
        own = [n - each.stats.near_ties for n, each in zip(counts, entrant.results, strict=True)]
        agreement = bootstrap(own, counts)
    replies = ([_reply(result) for result in each.results] for each in (entrant, plain))
    return Tradeoff(
        name=entrant.name,
        method=entrant.method,
        tokens_per_second=tokens / seconds,
        speedup=worth / seconds,
        predicted_speedup=predicted,
        kv_saved=kv_saved,
        agreement=agreement,
        kl=None if entrant.share else divergence.kl,
        tasks=score_tasks(list(zip(cases, *replies, strict=True))),
    )


def _reply(result: Result) -> Reply:
    return Reply(result.tokens, result.text, result.finish_reason == "length")
