"""Early exit: the two lossy methods' settings, and which sublayers each runs at which position.

`docs/methods.md` gives the rules.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

import numpy as np

from edgespec.backends.contract import Step, Steps
from edgespec.bundle.manifest import EarlyExit, Method, StoredModel
from edgespec.bundle.traffic import adapter_bytes, pass_bytes, sublayer_bytes
from edgespec.errors import EdgespecError, UsageError
from edgespec.options import (
    between,
    check_choice,
    check_options,
    one_of,
    option,
    true_or_false,
    whole,
)

DEFAULT_SPEEDUP, DEFAULT_PERIOD = 1.16, 4
_SPEEDUPS, _TOKENS = between(1, 100), whole(1, 1 << 24)
# SkipDecode's saving runs from this share below its mean to as much above, as in the paper at 2x.
_SPREAD = 1 / 3


@dataclass(frozen=True)
class SkipDecode:
    """Each token of an answer runs a little less of the model than the one before."""

    name: ClassVar[str] = "skipdecode"

    speedup: float = option(
        DEFAULT_SPEEDUP, "By bytes read, on average over the horizon.", _SPEEDUPS
    )
    horizon: int = option(128, "Tokens, after which the depth stays as it is.", _TOKENS)
    order: str = option("searched", "Or paper: the lowest first.", one_of(("searched", "paper")))
    adapters: bool = option(True, "Repair with them, where the bundle has them.", true_or_false)

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class LoRADrop:
    """Some sublayers run only on every `period`th token. Adapters stand in between."""

    name: ClassVar[str] = "lora-drop"

    period: int = option(DEFAULT_PERIOD, "Every sublayer runs once in this many tokens.", _TOKENS)
    speedup: float | None = option(
        None, "By bytes read. By default, the same sublayers are dropped at any period.", _SPEEDUPS
    )
    adapters: bool = option(True, "False skips with no repair, for comparison.", true_or_false)

    def __post_init__(self) -> None:
        check_options(self)


EarlyExitSetting = SkipDecode | LoRADrop
_METHODS: dict[str, type[EarlyExitSetting]] = {SkipDecode.name: SkipDecode, LoRADrop.name: LoRADrop}


def parse_early_exit(given: object) -> EarlyExitSetting | None:
    """Text is a method's name, then perhaps `:setting=value,...`."""
    if given is None or isinstance(given, EarlyExitSetting):
        return given
    name, _, listed = given.partition(":") if isinstance(given, str) else (given, "", "")
    check_choice("early_exit", name, _METHODS)
    method = _METHODS[str(name)]
    values = {}
    for each in filter(None, listed.split(",")):
        key, _, text = map(str.strip, each.partition("="))
        check_choice(f"a setting of {name}", key, [f.name for f in dataclasses.fields(method)])
        try:
            values[key] = json.loads(text.lower())
        except (ValueError, RecursionError):
            values[key] = text
    return method(**values)


def method_of(setting: EarlyExitSetting) -> Method:
    if isinstance(setting, LoRADrop):
        return "lora-drop"
    return "paper-order skipdecode" if setting.order == "paper" else "skipdecode"


def spell(setting: EarlyExitSetting) -> str:
    """The shortest text that `parse_early_exit` reads as this setting."""
    changed = [
        f"{field.name}={str(value).lower()}"
        for field in dataclasses.fields(setting)
        if (value := getattr(setting, field.name)) != field.default
    ]
    return f"{setting.name}:{','.join(changed)}" if changed else setting.name


@dataclass(frozen=True)
class Schedule:
    start: int  # the prompt's last position. Earlier ones run everything
    table: Steps  # the kinds of row that there are; the first runs everything
    kind: Callable[[int], int]  # by tokens since `start`

    def steps(self, positions: Sequence[int]) -> Steps:
        start = self.start
        return self.table[[self.kind(p - start) if p >= start else 0 for p in positions]]


class Depths:
    """Makes the schedules of one target."""

    def __init__(self, target: StoredModel, found: EarlyExit | None) -> None:
        self.found = found
        self._total, self._sizes = pass_bytes(target), sublayer_bytes(target)
        self._adapter = adapter_bytes(found.adapters) if found else 0

    def schedule(self, setting: EarlyExitSetting, prompt_length: int) -> Schedule | None:
        """None if it would skip nothing. The first token always runs in full."""
        start = max(prompt_length, 1) - 1
        if isinstance(setting, SkipDecode):
            schedule = self._skip_decode(setting, start)
        else:
            schedule = self._lora_drop(setting, start)
        return schedule if (schedule.table >= Step.SKIP).any() else None

    def shallow_row(self, speedup: float) -> Steps:
        """[1, sublayers]: SkipDecode's depth half way through its horizon."""
        schedule = self._skip_decode(SkipDecode(speedup, horizon=1), 0)
        return schedule.steps([1])

    def reach(self, setting: EarlyExitSetting) -> float:
        """The highest speed-up that such a setting can have."""
        share = 1 - 1 / setting.period if isinstance(setting, LoRADrop) else 1
        return self._total / (self._total - max(self._savings(setting, share)))

    def within_reach(self, setting: EarlyExitSetting) -> EarlyExitSetting:
        """Very few layers make the reach short."""
        return dataclasses.replace(setting, speedup=min(setting.speedup or 1, self.reach(setting)))

    def speedup(self, steps: Steps) -> float:
        """What the bytes of these rows predict, if each has a pass of its own."""
        read = len(steps) * self._total - ((steps >= Step.SKIP) @ np.array(self._sizes)).sum()
        read += self._adapter * np.count_nonzero((steps != Step.RUN) & (steps != Step.SKIP))
        return float(len(steps) * self._total / read) if len(steps) else 1.0

    def _skip_decode(self, setting: SkipDecode, start: int) -> Schedule:
        order, savings = self._order(setting), np.array(self._savings(setting, 1))
        mean = self._wanted_saving(setting, setting.speedup)
        rise = min(_SPREAD * mean, savings[-1] - mean)
        table = np.zeros((len(order) + 1 if mean else 1, len(self._sizes)), np.uint8)
        for count in range(1, len(table)):
            table[count, list(order[:count])] = Step.ADAPT if self._repairs(setting) else Step.SKIP
        halfway, horizon = (savings[1:] + savings[:-1]) / 2, setting.horizon

        def kind(since: int) -> int:
            progress = min((since - 0.5) / horizon, 1)
            wanted = mean + rise * (2 * progress - 1)
            return int(np.searchsorted(halfway, wanted)) if since else 0

        return Schedule(start, table, kind)

    def _lora_drop(self, setting: LoRADrop, start: int) -> Schedule:
        if not (self.found and self.found.adapters):
            raise EdgespecError(
                "lora-drop needs adapters, and this model has none: export it with --lora-drop"
            )
        period = setting.period
        # With or without adapters the same sublayers go, so that the two can be compared.
        sized = LoRADrop(period if setting.speedup else DEFAULT_PERIOD)
        speedup = setting.speedup or min(DEFAULT_SPEEDUP, self.reach(sized))
        savings = np.array(self._savings(sized, 1 - 1 / sized.period))
        wanted = self._wanted_saving(sized, speedup)
        count = max(int(np.abs(savings - wanted).argmin()), 1) if wanted and period > 1 else 0
        table, dropped = np.zeros((3, len(self._sizes)), np.uint8), list(self.found.order[:count])
        table[1, dropped] = Step.REFRESH if setting.adapters else Step.RUN
        table[2, dropped] = Step.CARRY if setting.adapters else Step.SKIP
        return Schedule(start, table, lambda since: 2 if since % period else 1)

    def _order(self, setting: EarlyExitSetting) -> Sequence[int]:
        if isinstance(setting, SkipDecode) and setting.order == "paper":
            return range(2, len(self._sizes) - 2)  # one warm-up layer stays, and the top one
        if self.found is None:
            raise EdgespecError(
                "this bundle has no order in which to skip layers: export it again, "
                "on a machine that runs the native backend"
            )
        return self.found.order

    def _repairs(self, setting: EarlyExitSetting) -> bool:
        by_paper = isinstance(setting, SkipDecode) and setting.order == "paper"
        return bool(self._adapter and setting.adapters and not by_paper)

    def _savings(self, setting: EarlyExitSetting, share: float) -> list[float]:
        """Bytes a token, if each number of the order's sublayers is skipped this share of times."""
        price = self._adapter if self._repairs(setting) else 0
        each = (share * self._sizes[sublayer] - price for sublayer in self._order(setting))
        return list(accumulate(each, initial=0.0))

    def _wanted_saving(self, setting: EarlyExitSetting, speedup: float) -> float:
        if speedup > (reach := self.reach(setting)):
            period = f" at period {setting.period}" if isinstance(setting, LoRADrop) else ""
            raise UsageError(
                f"{setting.name}{period} can reach a speedup of {math.floor(100 * reach) / 100} "
                f"on this model, not {speedup:g}"
            )
        return self._total * (1 - 1 / speedup)


def describe_loss(depths: Depths, setting: EarlyExitSetting, schedule: Schedule) -> str:
    """Quotes the setting nearest in speed, of those that export measured."""
    method = method_of(setting)
    tokens = setting.horizon if isinstance(setting, SkipDecode) else setting.period
    sampled = np.linspace(1, tokens, min(tokens, 256)).astype(int) + schedule.start
    speedup = depths.speedup(schedule.steps(sampled.tolist()))
    text = f"early exit is lossy: {method} reads {speedup:.2f}x fewer bytes"
    losses = [x for x in depths.found.losses if x.method == method] if depths.found else []
    if not losses or (not setting.adapters and depths.found and depths.found.adapters):
        return f"{text}. Export did not measure this setting's loss; edgespec eval does"
    loss = min(losses, key=lambda loss: abs(1 / loss.speedup - 1 / speedup))
    return (
        f"{text}. On calibration text, {loss.speedup:.2f}x kept the full model's top token "
        f"{loss.agreement:.0%} of the time, with a KL of {loss.kl:.2f}"
    )
