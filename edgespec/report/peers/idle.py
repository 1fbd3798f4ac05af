"""Keeps one engine's spinning threads out of the next engine's time."""

import time

_STEP_SECONDS = 0.005
_QUIET_STEPS = 3  # other threads' CPU time is counted at scheduler ticks, which may be 10 ms apart
_MOST_STEPS = 200


def wait_until_idle() -> None:
    """Return once this process has stopped using the CPU, or after about a second.

    OpenMP and ONNX Runtime workers spin for a while after their last job. Forbidding that would
    slow the peer down, so it is waited out instead.
    """
    quiet = 0
    for _ in range(_MOST_STEPS):
        before = time.process_time()
        time.sleep(_STEP_SECONDS)
        quiet = quiet + 1 if time.process_time() - before < _STEP_SECONDS / 10 else 0
        if quiet == _QUIET_STEPS:
            return
