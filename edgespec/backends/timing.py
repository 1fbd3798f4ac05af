"""Times a backend's steps, to choose among shapes and among backends."""

import statistics
import time

from edgespec.backends.contract import Backend, Segment

_WARM_UP, _STEPS = 3, 24  # a provider may compile or capture in its first passes
_PATIENCE_SECONDS = 1.0


def step_seconds(backend: Backend) -> float:
    """The median of plain steps, each on an empty cache."""
    cache, readings = backend.new_cache(), list[float]()
    while len(readings) < _WARM_UP + _STEPS and sum(readings[_WARM_UP:]) < _PATIENCE_SECONDS:
        started = time.perf_counter()
        backend.run_to_choose([Segment(cache, [0], [-1], 1)])
        readings.append(time.perf_counter() - started)
        cache.commit([])
    return statistics.median(readings[_WARM_UP:])
