"""How a long job tells of its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # a stage's name, and the share of it that is done


def silent(stage: str, share: float) -> None:
    pass
