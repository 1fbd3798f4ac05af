"""Finds a peer's fastest settings in stages: weights, attention, and then speculation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import geometric_mean

from edgespec.errors import EdgespecError
from edgespec.report.bench.notebook import Notebook, Reading
from edgespec.report.bench.texts import TuningTexts
from edgespec.report.peers.contract import Choice, Peer

Aim = Callable[[Reading], float]  # more is better


def decoding(reading: Reading) -> float:
    return reading.decoding


def prefill(reading: Reading) -> float:
    return reading.prefill


def both(reading: Reading) -> float:
    return reading.prefill * reading.decoding


_PLAIN_TOKENS, _SPECULATED_TOKENS = 16, 40
_CLOSE, _FINALISTS = 0.9, 2  # only so many go on, and only if they are this near the leader
_LONGEST_TRIAL = 2048


class Tuner:
    """It takes only the readings that a question needs, and none that the notebook holds."""

    def __init__(
        self,
        peer: Peer,
        notebook: Notebook,
        texts: TuningTexts,
        progress: Callable[[str, float], None],
    ) -> None:
        self._peer, self._notebook, self._texts, self._progress = peer, notebook, texts, progress
        self.failures: dict[Choice, EdgespecError] = {}

    def plain(self, aim: Aim, length: int = 0) -> Choice:
        """For a prompt of `length`, attention is chosen at half of that, up to _LONGEST_TRIAL."""
        attention = self._attention
        if (size := min(length // 2, _LONGEST_TRIAL)) > len(self._texts.trials[0]):
            stage, prompt = f"attention at {size:,} tokens", self._texts.running[:size]
            attention = self._heat(stage, self._attention_choices, prompt)
        return Choice(_best(self._weights, aim).weights, _best(attention, aim).attention)

    def speculative(self) -> Choice | None:
        menu, first = self._peer.menu, self._texts.questions[0]
        base, finalists = self._base_for_speculation(decoding), []
        # One prompt can favour a kind of drafter, so each kind has its own heat.
        for stage, kind in (("draft model", menu.drafts), ("lookup", menu.lookups)):
            choices = [replace(base, speculation=each) for each in kind]
            found = self._round(stage, choices, [first], speculating=True)
            finalists += _leaders({choice: each[0] for choice, each in found.items()}, decoding)
        if not (speeds := self._speeds("speculation", finalists)):
            return None
        # Checking several tokens is a small prefill, so prefill's settings may suit it better.
        winner = max(speeds, key=speeds.__getitem__)
        other = replace(self._base_for_speculation(prefill), speculation=winner.speculation)
        speeds |= self._speeds("speculation on prefill's settings", [other])
        return max(speeds, key=speeds.__getitem__)

    @cached_property
    def _weights(self) -> dict[Choice, Reading]:
        menu = self._peer.menu
        return self._race("weights", [Choice(each, menu.attention[0]) for each in menu.weights])

    @cached_property
    def _attention(self) -> dict[Choice, Reading]:
        return self._race("attention", self._attention_choices)

    @property
    def _attention_choices(self) -> list[Choice]:
        weights = _best(self._weights, decoding).weights
        return [Choice(weights, each) for each in self._peer.menu.attention]

    def _base_for_speculation(self, aim: Aim) -> Choice:
        menu = self._peer.menu
        weights = {c: r for c, r in self._weights.items() if c.weights not in menu.only_plain}
        attention = {c: r for c, r in self._attention.items() if c.attention not in menu.only_plain}
        return Choice(
            _best(weights, aim).weights if weights else menu.weights[0],
            _best(attention, aim).attention if attention else menu.attention[0],
        )

    def _race(self, stage: str, choices: Sequence[Choice]) -> dict[Choice, Reading]:
        first, second = self._texts.trials
        found = self._heat(stage, choices, first)
        leaders = [_leaders(found, aim) for aim in (decoding, prefill)]
        close = list(dict.fromkeys(each for group in leaders if len(group) > 1 for each in group))
        for choice, (again,) in self._round(f"{stage}, again", close, [second]).items():
            # Other programs can only have slowed a reading down.
            found[choice] = Reading(
                max(found[choice].prefill, again.prefill),
                max(found[choice].decoding, again.decoding),
            )
        return found

    def _heat(
        self, stage: str, choices: Sequence[Choice], prompt: list[int]
    ) -> dict[Choice, Reading]:
        if not (found := self._round(stage, choices, [prompt])):
            raise self.failures[choices[0]]
        return {choice: readings[0] for choice, readings in found.items()}

    def _speeds(self, stage: str, choices: Sequence[Choice]) -> dict[Choice, float]:
        found = self._round(stage, choices, self._texts.questions, speculating=True)
        return {
            choice: geometric_mean(speeds)
            for choice, readings in found.items()
            if (speeds := [each.decoding for each in readings if each.decoding])
        }

    def _round(
        self,
        stage: str,
        choices: Sequence[Choice],
        prompts: Sequence[list[int]],
        speculating: bool = False,
    ) -> dict[Choice, list[Reading]]:
        """A choice that fails is left out."""
        tokens, found = _SPECULATED_TOKENS if speculating else _PLAIN_TOKENS, {}

        def take(done: int, prompt: list[int]) -> Reading:
            self._progress(stage, done / len(choices))
            # Past its stop token, an answer tends to loop, which would flatter a drafter.
            timing = self._peer.answer(choices[done], prompt, tokens, stops=speculating)
            self._progress(stage, (done + 1) / len(choices))
            return Reading.of(len(prompt), timing)

        for done, choice in enumerate(choices):
            if choice in self.failures:
                continue
            try:
                found[choice] = [
                    self._notebook.reading((choice, prompt, tokens), partial(take, done, prompt))
                    for prompt in prompts
                ]
            except EdgespecError as error:
                self.failures[choice] = error
            finally:
                self._peer.unload()
        return found


def _best(readings: Mapping[Choice, Reading], aim: Aim) -> Choice:
    return max(readings, key=lambda choice: aim(readings[choice]))


def _leaders(readings: Mapping[Choice, Reading], aim: Aim) -> list[Choice]:
    ranked = sorted(readings, key=lambda choice: -aim(readings[choice]))[:_FINALISTS]
    return [each for each in ranked if aim(readings[each]) >= _CLOSE * aim(readings[ranked[0]])]
