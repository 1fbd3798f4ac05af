"""How a long job tells of its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # a stage's name, and the share of it that is done


def silent(stage: str, share: float) -> None:
    pass


def by_bytes(progress: Progress, stage: str) -> Callable[[int, int], None]:
    return lambda done, total: progress(stage, done / total)
