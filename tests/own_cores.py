"""Under `pytest -n`, keeps each worker to its own cores, since idle threads spin."""

import os

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cpus, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cpus[int(worker.removeprefix("gw")) :: count] or cpus)
