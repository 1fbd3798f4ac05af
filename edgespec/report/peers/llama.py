"""llama.cpp as a peer: its models, the settings worth trying, and its decoding loop."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf.convert.model import GgufUnsupported, write_gguf
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import Method, PeerAbsent, PeerSetup, Timing, wait_until_idle
from edgespec.report.peers.llama_api import Attention, Context, Weights, describe_build, quantise
from edgespec.report.peers.llama_drafters import Drafter, DraftSimple, NgramCache, NgramSimple

_KINDS = {"int4": "Q4_0", "int8": "Q8_0", "f16": "F16"}
_DRAFT_KINDS = ("Q8_0", "Q4_0")
# A quantised value cache needs flash attention.
_ATTENTIONS = (Attention(True, "f16"), Attention(False, "f16"), Attention(True, "q8_0"))
_SMALLEST_CACHE = Attention(True, "q4_0")  # can only pay at long context, as in a timed pass
_TRIAL_CONTEXT, _TRIAL_ROWS, _TRIALS = 320, 4, 5


class LlamaPeer:
    name = "llama.cpp"

    def __init__(self, setup: PeerSetup) -> None:
        self.description = describe_build()
        self._setup = setup
        with ExitStack() as loaded:

            def load(source: str, kind: str) -> Weights:
                path = gguf_file(setup.checkpoint(source), kind, setup)
                return loaded.enter_context(closing(Weights(path)))

            self._target = load(setup.target, _KINDS[setup.precision])
            self._drafts = {kind: load(setup.draft, kind) for kind in _DRAFT_KINDS if setup.draft}
            self._contexts = {each: self._context(self._target, each) for each in _ATTENTIONS[:2]}
            with suppress(PeerAbsent):  # these need a head size that is a multiple of 32
                for each in (_ATTENTIONS[2], _SMALLEST_CACHE):
                    self._contexts[each] = self._context(self._target, each)
            self._loaded = loaded.pop_all()
        self._usual = [each for each in _ATTENTIONS if each in self._contexts]
        self._best_for_pass: dict[tuple[int, int], Attention] = {}

    def candidates(self) -> list[Method]:
        methods = [self._method("plain", attention, {}) for attention in self._usual]
        attention = self._attention_for_batches
        # 3 or 7 draft tokens make a batch of 4 or 8, which the repacked kernels take whole.
        if self._drafts:
            methods += [
                self._method("draft model", attention, drafters)
                for drafters in (
                    self._draft_simple("Q8_0", n_max=3, p_min=0.0),
                    self._draft_simple("Q4_0", n_max=3, p_min=0.0),
                    self._draft_simple("Q8_0", n_max=7, p_min=0.5),
                    _ngram_simple(3, 7) | self._draft_simple("Q8_0", n_max=3, p_min=0.0),
                )
            ]
        lookups = (_ngram_cache(3), _ngram_cache(7), _ngram_simple(2, 3), _ngram_simple(3, 7))
        return methods + [self._method("lookup", attention, drafters) for drafters in lookups]

    def pass_seconds(self, rows: int, context_tokens: int) -> float:
        if rows < 1 or not 0 <= context_tokens <= self._setup.context - rows:
            raise UsageError(
                f"no pass of {rows} rows after {context_tokens} tokens "
                f"fits a context of {self._setup.context}"
            )
        trial = min(rows, _TRIAL_ROWS), context_tokens
        if trial not in self._best_for_pass:
            self._best_for_pass[trial] = self._fastest(list(self._contexts), *trial)
        seconds = self._time_pass(self._best_for_pass[trial], rows, context_tokens)
        wait_until_idle()
        return seconds

    def close(self) -> None:
        self._loaded.close()

    @cached_property
    def _attention_for_batches(self) -> Attention:
        """Found by trial, since crossing it with every drafter would triple the candidates."""
        self._setup.notify("llama.cpp: choosing its attention settings")
        rows = min(_TRIAL_ROWS, self._setup.context)
        return self._fastest(self._usual, rows, min(_TRIAL_CONTEXT, self._setup.context - rows))

    def _fastest(self, choices: Sequence[Attention], rows: int, context_tokens: int) -> Attention:
        trials = [
            (self._time_pass(attention, rows, context_tokens), attention)
            for _ in range(_TRIALS)
            for attention in choices
        ]
        wait_until_idle()
        return min(trials, key=lambda trial: trial[0])[1]

    def _time_pass(self, attention: Attention, rows: int, context_tokens: int) -> float:
        context = self._contexts[attention]
        # Which tokens the cache holds makes no difference to the time.
        filler = [position % self._target.vocabulary for position in range(context_tokens + rows)]
        context.truncate(context_tokens)
        if len(context.tokens) < context_tokens:
            context.run(filler[len(context.tokens) : context_tokens])
        # An untimed pass builds the graph and wakes the threads, as the last round would have.
        context.run(filler[context_tokens:], rows)
        context.truncate(context_tokens)
        start = time.perf_counter()
        context.run(filler[context_tokens:], rows)
        return time.perf_counter() - start

    def _context(self, weights: Weights, attention: Attention) -> Context:
        return weights.context(attention, self._setup.context, self._setup.threads)

    def _draft_simple(self, kind: str, n_max: int, p_min: float) -> dict[str, Drafter]:
        attention = Attention(self._attention_for_batches.flash, "f16")  # one flag sets both models
        context = self._context(self._drafts[kind], attention)
        drafter = DraftSimple(context, self._target.vocabulary, n_max, p_min)
        return {f"draft-simple {kind} n_max={n_max} p_min={p_min:g}": drafter}

    def _method(self, name: str, attention: Attention, drafters: dict[str, Drafter]) -> Method:
        settings = ", ".join([_KINDS[self._setup.precision], str(attention), *drafters])
        answer = partial(self._answer, self._contexts[attention], list(drafters.values()))
        return Method(self.name, name, settings, answer)

    def _answer(
        self, target: Context, drafters: list[Drafter], prompt: Sequence[int], max_tokens: int
    ) -> Timing:
        limit = len(prompt) + self._setup.answer_room(prompt, max_tokens)
        stops = frozenset(self._setup.stop_tokens)
        target.truncate(0)

        start = time.perf_counter()
        for drafter in drafters:
            drafter.start(prompt)
        history = [*prompt, int(target.run(prompt).argmax())]
        prefilled = time.perf_counter()
        passes = 0
        while len(history) < limit and history[-1] not in stops:
            # As in llama.cpp, the first drafter with anything to say is the one that is heard.
            offers = (drafter.draft(history, limit - len(history) - 1) for drafter in drafters)
            drafted = next(filter(None, offers), [])
            logits = target.run([history[-1], *drafted], rows=len(drafted) + 1)
            passes += 1
            for row, token in zip(logits, [*drafted, None], strict=True):
                history.append(int(row.argmax()))
                if history[-1] != token or token in stops:
                    break
            target.truncate(len(history) - 1)
        end = time.perf_counter()

        wait_until_idle()
        return Timing(history[len(prompt) :], prefilled - start, end - prefilled, passes)


def _ngram_simple(size_n: int, size_m: int) -> dict[str, Drafter]:
    return {f"ngram-simple size_n={size_n} size_m={size_m}": NgramSimple(size_n, size_m)}


def _ngram_cache(n_max: int) -> dict[str, Drafter]:
    return {f"ngram-cache n_max={n_max}": NgramCache(n_max)}


def gguf_file(checkpoint: Checkpoint, kind: str, setup: PeerSetup) -> Path:
    def convert(folder: Path) -> None:
        setup.notify(f"llama.cpp: converting {checkpoint.name} to {kind}")
        unquantised = folder / "F16.gguf"
        try:
            write_gguf(checkpoint, unquantised, needs_tokenizer=False)  # peers are given token ids
        except GgufUnsupported as error:
            raise PeerAbsent(str(error)) from error
        if kind != "F16":
            quantise(unquantised, folder / f"{kind}.gguf", kind, setup.threads)
            unquantised.unlink()

    recipe = version("llama-cpp-python")
    return converted(setup.cache, checkpoint, f"gguf-{kind}", recipe, convert) / f"{kind}.gguf"
