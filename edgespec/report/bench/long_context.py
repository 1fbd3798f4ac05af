"""The long-context case: each engine prefills one prompt of an exact length, and then decodes."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from edgespec.backends.native.extension import chosen_kernels, kernel_sets
from edgespec.cache import file_states
from edgespec.device import cpu_name
from edgespec.errors import EdgespecError, UsageError
from edgespec.loading import Loading
from edgespec.progress import Progress
from edgespec.report.bench.figures import OURS, LongContext
from edgespec.report.bench.notebook import Notebook, Reading
from edgespec.report.bench.rivals import Rival
from edgespec.report.bench.tuning import both, decoding, prefill
from edgespec.report.peers.contract import Choice, Timing
from edgespec.runtime.model import Model

DEFAULT_TOKENS = 1024
ANSWER_TOKENS = 32
_REPEATS, _LONGEST_REPEATED = 3, 1024
_LONGEST_TWICE = 4096  # past this, one setting must serve both prefill and decoding
_RESUMED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class _Entrant:
    engine: str
    settings: str
    answer: Callable[[Sequence[int]], Timing]
    rival: Rival | None = None


def parse_lengths(text: str | None) -> list[int] | None:
    """None is the default."""
    if text is None:
        return None
    if text.strip() in ("off", "0"):
        return []
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise UsageError(f"--long-context takes off, or lengths such as 512,4096, not {text!r}")
    return sorted(set(map(int, words)))


def fitting_lengths(lengths: Sequence[int] | None, context: int) -> list[int]:
    room = context - ANSWER_TOKENS
    if lengths is None:
        return [DEFAULT_TOKENS] if room >= DEFAULT_TOKENS else []
    if lengths and max(lengths) > room:
        raise UsageError(
            f"--long-context {max(lengths)} and an answer of {ANSWER_TOKENS} "
            f"do not fit a context of {context}"
        )
    return list(lengths)


def measure(
    model: Model,
    loading: Loading,
    rivals: Sequence[Rival],
    prompts: Sequence[list[int]],
    progress: Progress,
) -> list[LongContext]:
    notebook = _unfinished_readings(model, loading)
    found = [row for each in prompts for row in _measure(model, rivals, each, notebook, progress)]
    notebook.discard()  # the next run measures all sides afresh
    return found


def _unfinished_readings(model: Model, loading: Loading) -> Notebook:
    """Of an interrupted run of this very build, on this model and machine."""
    extension = importlib.util.find_spec("edgespec._native")
    build = file_states(Path(extension.origin)) if extension and extension.origin else None
    kernels = chosen_kernels() if kernel_sets() else None
    files = file_states(model.source.location)
    subject = loading, files, build, kernels, model.hardware.threads, cpu_name()
    return Notebook("long-context", subject, _RESUMED_SECONDS)


def _measure(
    model: Model,
    rivals: Sequence[Rival],
    prompt: list[int],
    notebook: Notebook,
    progress: Progress,
) -> list[LongContext]:
    entrants = [_Entrant(OURS, "plain", partial(_our_answer, model))]
    entrants += [entrant for rival in rivals for entrant in _entrants(rival, len(prompt))]
    repeats = _REPEATS if len(prompt) <= _LONGEST_REPEATED else 1
    readings: list[list[Reading]] = [[] for _ in entrants]
    resumed, failed = set(), set()

    def take(entrant: _Entrant, repeat: int) -> Reading:
        stage = f"A prompt of {len(prompt):,} tokens: {entrant.engine}, {entrant.settings}"
        progress(stage, repeat / repeats)
        timing = entrant.answer(prompt)
        progress(stage, (repeat + 1) / repeats)
        return Reading.of(len(prompt), timing)

    for repeat in range(repeats):
        for turn in range(len(entrants)):
            if (index := (turn + repeat) % len(entrants)) in failed:
                continue
            entrant = entrants[index]
            what = entrant.rival and entrant.rival.subject, entrant.settings, prompt, repeat
            if notebook.is_from_earlier_run(what):
                resumed.add(index)
            try:
                readings[index].append(notebook.reading(what, partial(take, entrant, repeat)))
            except EdgespecError as error:
                if entrant.rival is None:
                    raise
                failed.add(index)
                entrant.rival.peer.remarks.append(f"At {len(prompt):,} tokens: {error}")
    return [
        LongContext(
            engine=entrant.engine,
            settings=entrant.settings,
            prompt_tokens=len(prompt),
            repeats=len(taken),
            prompt_tokens_per_second=median(each.prefill for each in taken),
            tokens_per_second=median(each.decoding for each in taken),
            resumed=index in resumed,
        )
        for index, (entrant, taken) in enumerate(zip(entrants, readings, strict=True))
        if taken
    ]


def _entrants(rival: Rival, length: int) -> list[_Entrant]:
    peer, tuner = rival.peer, rival.tuner

    def answer(choice: Choice, prompt: Sequence[int]) -> Timing:
        try:
            return peer.answer(choice, prompt, ANSWER_TOKENS, stops=False)
        finally:
            peer.unload()

    try:
        choices = list(dict.fromkeys(tuner.plain(aim, length) for aim in (prefill, decoding)))
        if length > _LONGEST_TWICE and len(choices) > 1:
            peer.remarks.append(
                f"At {length:,} tokens it ran once, at the settings with the best product of "
                f"both speeds. In shorter trials, [{choices[0]}] prefilled fastest and "
                f"[{choices[1]}] decoded fastest."
            )
            choices = [tuner.plain(both, length)]
    except EdgespecError as error:
        peer.remarks.append(f"At {length:,} tokens: {error}")
        return []
    return [_Entrant(peer.name, str(each), partial(answer, each), rival) for each in choices]


def _our_answer(model: Model, prompt: Sequence[int]) -> Timing:
    model.reset()
    generate = partial(model.generate, raw=True, speculate="off")
    result = generate(prompt, max_tokens=ANSWER_TOKENS)
    tokens, seconds = list(result.tokens), result.stats.decode_seconds
    history = [*prompt, *tokens]
    # After an early stop token it goes on from its cache, with a token of the prompt in its place.
    while (room := len(prompt) + ANSWER_TOKENS - len(history)) > 0:
        history[-1] = prompt[room % len(prompt)]
        more = generate(history, max_tokens=room)
        history += more.tokens
        tokens += more.tokens[1:]
        seconds += more.stats.decode_seconds
    model.reset()  # the peers need the memory
    return Timing(tokens, result.stats.prefill_seconds, seconds)
