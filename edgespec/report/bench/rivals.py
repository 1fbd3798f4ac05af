"""Opens the peers that a benchmark names, and finds each one's fastest settings."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.errors import EdgespecError
from edgespec.report.bench.figures import PLAIN, PeerNote
from edgespec.report.bench.summary import decoding_speed
from edgespec.report.peers import Peer, PeerSetup, open_peer
from edgespec.report.peers.contract import Method, Timing

_TUNING_TOKENS = 48


@dataclass(frozen=True)
class Rival:
    note: PeerNote
    peer: Peer | None = None
    methods: Sequence[Method] = ()


def open_rival(
    name: str,
    setup: PeerSetup,
    tuning_prompts: Sequence[Sequence[int]],
    closing: contextlib.ExitStack,
    progress: Callable[[float], None],
) -> Rival:
    """A peer that is not installed, or cannot get or run this model, is noted as absent."""
    try:
        peer = closing.enter_context(contextlib.closing(open_peer(name, setup)))
        methods = _fastest(peer.candidates(), tuning_prompts, progress)
    except EdgespecError as error:
        return Rival(PeerNote(name, None, str(error), {}))
    settings = {method.name: method.settings for method in methods}
    return Rival(PeerNote(name, peer.description, None, settings), peer, methods)


def _fastest(
    candidates: Sequence[Method],
    prompts: Sequence[Sequence[int]],
    progress: Callable[[float], None],
) -> list[Method]:
    """The fastest plain decoding, and the fastest speculation."""
    timings: dict[Method, list[Timing]] = {candidate: [] for candidate in candidates}
    for candidate in candidates:
        candidate.answer(prompts[0][:16], 4)  # loads and warms it
    for turn, prompt in enumerate(prompts):
        for candidate in candidates[::-1] if turn % 2 else candidates:
            timings[candidate].append(candidate.answer(prompt, _TUNING_TOKENS))
        progress((turn + 1) / len(prompts))
    slowest_first = sorted(candidates, key=lambda candidate: decoding_speed(timings[candidate]))
    best = {candidate.name == PLAIN: candidate for candidate in slowest_first}
    return [best[plain] for plain in (True, False) if plain in best]
