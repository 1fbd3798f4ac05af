"""Which settings to compare, on which prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.errors import UsageError
from edgespec.runtime.depth import Depths
from edgespec.runtime.early_exit import (
    EarlyExitSetting,
    LoRADrop,
    SkipDecode,
    parse_early_exit,
)

_USUAL = (
    *(SkipDecode(1.05), SkipDecode(), SkipDecode(1.5), SkipDecode(2)),
    *(LoRADrop(speedup=1.05), LoRADrop(), LoRADrop(speedup=1.3)),
)


@dataclass(frozen=True)
class Comparison:
    settings: Sequence[EarlyExitSetting] = ()  # by default, the usual ones that the model has
    every_prompt: bool = False  # or only a few short ones
    smaller: str | None = None  # by default, the draft

    @property
    def insisted_on(self) -> bool:
        """If not, a model that cannot skip layers goes without it."""
        return self.every_prompt or self.smaller is not None

    def chosen(self, depths: Depths) -> Sequence[EarlyExitSetting]:
        if self.settings or (self.insisted_on and not depths.found):
            return self.settings or [SkipDecode()]  # which will say what the bundle lacks
        found = depths.found
        return [
            setting
            for setting in _USUAL
            if found
            and (found.adapters or isinstance(setting, SkipDecode))
            and (setting.speedup or 1) <= depths.reach(setting)
        ]


def parse_comparison(names: Sequence[str] | None, smaller: str | None) -> Comparison | None:
    """From each `--early-exit`: `off`, `all`, or a setting."""
    names = list(dict.fromkeys(names or ()))
    if {"off", "all"} & set(names) and len(names) > 1:
        raise UsageError("--early-exit off and --early-exit all each stand alone")
    if names == ["off"]:
        return None
    settings = [parse_early_exit(name) for name in names if name != "all"]
    return Comparison([setting for setting in settings if setting], bool(names), smaller)
