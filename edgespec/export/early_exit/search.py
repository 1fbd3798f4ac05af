"""Orders sublayers by how little the model misses them, for the bytes that they save."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from edgespec.backends.top import log_softmax
from edgespec.export.calibrate.float_model.operators import normalized
from edgespec.export.early_exit.probe import Probe
from edgespec.quant.low_rank import LowRank
from edgespec.quant.search import Floats


class Trials:
    """Measures the answers' KL when they skip one sublayer more than those chosen so far."""

    def __init__(self, probe: Probe, estimates: Mapping[int, LowRank]) -> None:
        self._probe, self._estimates = probe, estimates
        self._exact = [probe.embeddings()]
        everyone = np.ones_like(probe.answers)
        for sublayer in range(probe.sublayers):
            self._exact.append(probe.run(sublayer, self._exact[-1], everyone))
        self._wanted = log_softmax(probe.logits(self._exact[-1][probe.answers]))
        self._probabilities = np.exp(self._wanted)
        self.streams = self._exact  # before each sublayer, with the chosen ones skipped

    def without(self, sublayer: int, chosen: Collection[int]) -> tuple[float, list[Floats]]:
        probe, streams = self._probe, self.streams[: sublayer + 1]
        answers, everyone = probe.answers, np.ones_like(probe.answers)
        for later in range(sublayer, probe.sublayers):
            if later == sublayer or later in chosen:
                stream = streams[-1].copy()
                if estimate := self._estimates.get(later):
                    stream[answers] += estimate(normalized(probe.architecture, stream[answers]))
            else:
                stream = probe.run(later, streams[-1], answers if later % 2 else everyone)
            stream[~answers] = self._exact[later + 1][~answers]
            streams.append(stream)
        found = log_softmax(probe.logits(streams[-1][answers]))
        kl = float(np.einsum("tv,tv->", self._probabilities, self._wanted - found)) / len(found)
        return kl if np.isfinite(kl) else np.inf, streams


def search_order(
    trials: Trials,
    worth: Mapping[int, float],
    enough: Callable[[Sequence[int]], bool],
    *,
    rivals: Sequence[int],
    progress: Callable[[float], None],
) -> list[int]:
    """A lazy greedy search over the sublayers in `worth`, each of which saves that much.

    Skips harm each other, so step i measures its `rivals[i]` likeliest choices again, beside
    those already chosen. Later steps go by the latest measurements.
    """
    harms, done, work = {}, 0, len(worth) + sum(rivals)
    for done, sublayer in enumerate(worth, 1):
        harms[sublayer] = trials.without(sublayer, ())[0]
        progress(done / work)
    alone, order, kl = dict(harms), list[int](), 0.0

    def price(sublayer: int) -> float:
        return harms[sublayer] / worth[sublayer]

    while harms and not enough(order):
        likeliest = sorted(harms, key=price)
        if not order:  # every setting should save some of the cache
            likeliest = [sublayer for sublayer in likeliest if sublayer % 2 == 0][:1] or likeliest
        measured = {}
        for sublayer in likeliest[: rivals[len(order)] if len(order) < len(rivals) else 0]:
            measured[sublayer] = trials.without(sublayer, order)
            # A few tokens are a noisy guide, and no skip does less harm in company than alone.
            harms[sublayer] = max(
                (measured[sublayer][0] - kl + alone[sublayer]) / 2, alone[sublayer]
            )
            progress((done := done + 1) / work)
        order.append(best := min(measured or likeliest[:1], key=price))
        if measured:
            kl, trials.streams = measured[best]
        del harms[best]
    return order
