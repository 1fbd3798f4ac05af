"""Chooses a token from logits.

Sampling adds Gumbel noise keyed by (seed, position, token) and takes the largest. The choice at a
position then depends on that position's logits alone, however they were reached.
"""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.backends.contract import Logits, Row, Shortlist
from edgespec.backends.top import log_softmax, whole
from edgespec.errors import EdgespecError
from edgespec.runtime.settings import BAN, Settings
from edgespec.text.guide import Guide

_MIXERS = (0x9E3779B1, 0x7FEB352D, 0x846CA68B)
_UNIFORM_BITS = 23  # as many as float32 holds with half a step to spare
_NOISE_SPAN = 20.0  # of such noise: a token further than this below the best cannot win
_GREEDY_BELOW = 1e-6
_UNLISTED = 2**32 - 1  # in place of a token, for the noise of all that a shortlist leaves out
_SUM_ERROR = 1e-4  # of a shortlist's probabilities
_BANNED = -1e6  # finite, so that a grammar that allows nothing else still has a way on


class Noise:
    def __init__(self, seed: int | None) -> None:
        self._seed = secrets.randbits(64) if seed is None else int(seed)

    def of_many(self, position: int, tokens: NDArray[np.intp]) -> Logits:
        first, second = self._keys(position)
        x = tokens.astype(np.uint32) * np.uint32(_MIXERS[0]) + np.uint32(first)
        x = (x ^ x >> 16) * np.uint32(_MIXERS[1]) + np.uint32(second)
        x = (x ^ x >> 15) * np.uint32(_MIXERS[2])
        uniform = ((x >> 32 - _UNIFORM_BITS).astype(np.float32) + 0.5) / 2**_UNIFORM_BITS
        noise: Logits = -np.log(-np.log(uniform))
        return noise

    def of_few(self, position: int, tokens: Sequence[int]) -> list[float]:
        """The same noise, without numpy's overhead, for drafters to look at."""
        first, second = self._keys(position)
        noise = []
        for token in tokens:
            x = (token * _MIXERS[0] + first) & 0xFFFFFFFF
            x = ((x ^ x >> 16) * _MIXERS[1] + second) & 0xFFFFFFFF
            x = (x ^ x >> 15) * _MIXERS[2] & 0xFFFFFFFF
            noise.append(-math.log(-math.log(((x >> 32 - _UNIFORM_BITS) + 0.5) / 2**_UNIFORM_BITS)))
        return noise

    def _keys(self, position: int) -> tuple[int, int]:
        digest = hashlib.blake2s(b"%d %d" % (self._seed, position), digest_size=8).digest()
        return divmod(int.from_bytes(digest, "little"), 1 << 32)


class Sampler:
    """One answer's choices: penalties, biases, guide, temperature, top-k, top-p, min-p, in turn."""

    def __init__(self, settings: Settings, prompt: Sequence[int], guide: Guide | None) -> None:
        self.guide = guide
        self.temperature = float(settings.temperature)
        self.noise = Noise(settings.seed) if self.temperature >= _GREEDY_BELOW else None
        self._settings = settings
        self.took_near_tie = False  # in its last choice
        self._position = len(prompt)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else None
        is_counted = settings.presence_penalty or settings.frequency_penalty
        self._counts = Counter[int]() if is_counted else None
        self._biased = np.array(list(settings.biases), np.intp)
        self._biases = np.array([b if b > -BAN else _BANNED for b in settings.biases.values()])

    def choose(self, row: Row, drafted: Sequence[int] = (), ends: Container[int] = ()) -> int:
        """The next token, which then counts as part of the answer.

        Under `near_ties`, one of the `drafted` may take the place of any token but the `ends`.
        """
        own = None if isinstance(row, np.ndarray) else self._from_shortlist(row)
        token = own = self._from_logits(whole(row)) if own is None else own
        if (share := self._settings.near_ties) and drafted and not (own in drafted or own in ends):
            favoured = self._from_logits(whole(row), drafted, -math.log(share))
            token = favoured if favoured in drafted else own
        self.took_near_tie = token != own
        if self.guide:
            token = self.guide.in_place_of(token)
        self.advance(token)
        return token

    def advance(self, token: int) -> None:
        self._position += 1
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self.guide:
            self.guide.advance(token)

    def _from_logits(self, logits: Logits, favoured: Sequence[int] = (), bias: float = 0) -> int:
        logits = self._adjusted(logits)
        if favoured:
            (logits := logits.copy())[list(favoured)] += bias
        if self.guide and (allowed := self.guide.allowed()) is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        token = int(logits.argmax())
        if not math.isfinite(largest := float(logits[token])):
            raise EdgespecError("the model's output is not finite; `edgespec inspect` checks it")
        if not self.noise:
            return token
        tokens = np.flatnonzero(logits >= largest - _NOISE_SPAN * self.temperature)
        return self._sample(tokens, logits[tokens] - largest, self.noise)

    def _from_shortlist(self, row: Shortlist) -> int | None:
        """None if it takes the whole row. Either way, each token has its usual probability."""
        settings, tokens, noise = self._settings, row.tokens, self.noise
        is_adjusted = self._seen or self._counts or self._biased.size or self.guide
        if is_adjusted or not math.isfinite(largest := float(row.logprobs[0])):
            return None
        if not noise:
            return int(tokens[0])
        gaps = row.logprobs - largest
        unlisted = self._most_unlisted(row)
        if 0 < settings.top_k <= len(tokens) or not unlisted:
            return self._sample(tokens, gaps, noise)
        if settings.top_k > 0:
            return None
        if settings.top_p == 1 and not settings.min_p:
            return self._against_unlisted(row, unlisted, noise)
        weights = np.exp(gaps / self.temperature)
        in_nucleus = settings.top_p * (weights.sum() + unlisted) > weights.sum()
        if in_nucleus and weights[-1] >= settings.min_p:
            return None
        # The unlisted cannot win, but they move the nucleus's edge, which may change the winner.
        token = self._sample(tokens, gaps, noise)
        return token if token == self._sample(tokens, gaps, noise, unlisted) else None

    def _most_unlisted(self, row: Shortlist) -> float:
        """A bound on their weights' sum, at this temperature, if the likeliest token weighs 1."""
        if not (count := row.vocabulary - len(row.tokens)):
            return 0.0
        total = math.log(max(1 - float(np.exp(row.logprobs).sum()), 0) + _SUM_ERROR)
        # The sum is largest with few that are as likely as the last listed, or with all alike.
        each = float(row.logprobs[-1]) if self.temperature <= 1 else total - math.log(count)
        bound = total - each + (each - float(row.logprobs[0])) / self.temperature
        return math.exp(min(bound, math.log(count)))

    def _against_unlisted(self, row: Shortlist, bound: float, noise: Noise) -> int:
        """The unlisted draw as one token with all their weight. If it wins, they draw again."""
        scores = (row.logprobs - row.logprobs[0]) / self.temperature
        scores += noise.of_many(self._position, row.tokens)
        margin = float(scores.max()) - noise.of_few(self._position, [_UNLISTED])[0]
        if math.log(bound) > margin:
            rest = (log_softmax(row.whole()) - row.logprobs[0]) / self.temperature
            rest[row.tokens] = -np.inf
            if np.exp(rest).sum() > math.exp(margin):
                return int((rest + noise.of_many(self._position, np.arange(len(rest)))).argmax())
        return int(row.tokens[scores.argmax()])

    def _adjusted(self, logits: Logits) -> Logits:
        settings = self._settings
        if self._seen or self._counts or self._biased.size:
            logits = logits.copy()
        if self._seen:
            seen, penalty = list(self._seen), np.float32(settings.repetition_penalty)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._counts:
            counts = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= (
                settings.presence_penalty + settings.frequency_penalty * counts
            )
        if self._biased.size:
            logits[self._biased] += self._biases
        return logits

    def _sample(
        self, tokens: NDArray[np.intp], gaps: Logits, noise: Noise, unlisted: float = 0.0
    ) -> int:
        """`gaps` are from the largest logit. `unlisted` is the weight of all other tokens."""
        top_k, top_p, min_p = self._settings.top_k, self._settings.top_p, self._settings.min_p
        if 0 < top_k < len(tokens):
            kept = np.flatnonzero(gaps >= np.partition(gaps, -top_k)[-top_k])
            kept = kept[np.argsort(-gaps[kept], kind="stable")[:top_k]]
            tokens, gaps = tokens[kept], gaps[kept]
        scaled = gaps / self.temperature
        scores = scaled + noise.of_many(self._position, tokens)
        if min_p > 0:
            scores[scaled < math.log(min_p)] = -np.inf
        best = scores.argmax()
        if top_p < 1:
            # Testing only the winner for a place in the nucleus saves sorting the vocabulary.
            weights = np.exp(scaled)
            nucleus = top_p * (weights.sum() + unlisted)
            while scaled[best] < 0 and (weights * (scaled > scaled[best])).sum() >= nucleus:
                scores[scaled <= scaled[best]] = -np.inf
                best = scores.argmax()
        return int(tokens[best])
