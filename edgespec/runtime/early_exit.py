"""The settings of the two lossy methods, and their spelling as text."""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

from edgespec.bundle.manifest import Method
from edgespec.errors import UsageError
from edgespec.runtime.arguments import check_choice, check_integer, check_number

DEFAULT_SPEEDUP, DEFAULT_PERIOD = 1.16, 4
_MOST_SPEEDUP, _MOST_TOKENS = 100, 1 << 24


@dataclass(frozen=True)
class SkipDecode:
    """Each token of an answer runs a little less of the model than the one before."""

    name: ClassVar[str] = "skipdecode"

    speedup: float = DEFAULT_SPEEDUP  # by bytes read, on average over the horizon
    horizon: int = 128  # tokens, after which the depth stays as it is
    order: str = "searched"  # or "paper"
    adapters: bool = True  # repair with them, where the bundle has them

    def __post_init__(self) -> None:
        check_number("speedup", self.speedup, 1, _MOST_SPEEDUP)
        check_integer("horizon", self.horizon, 1, _MOST_TOKENS)
        check_choice("order", self.order, ("searched", "paper"))
        _check_flag("adapters", self.adapters)


@dataclass(frozen=True)
class LoRADrop:
    """Some sublayers run only on every `period`th token. Adapters stand in between."""

    name: ClassVar[str] = "lora-drop"

    period: int = DEFAULT_PERIOD
    speedup: float | None = None  # by default, the same sublayers are dropped at any period
    adapters: bool = True  # False skips them with no repair, for comparison

    def __post_init__(self) -> None:
        check_integer("period", self.period, 1, _MOST_TOKENS)
        if self.speedup is not None:
            check_number("speedup", self.speedup, 1, _MOST_SPEEDUP)
        _check_flag("adapters", self.adapters)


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
    for option in filter(None, listed.split(",")):
        key, _, text = map(str.strip, option.partition("="))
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


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}")
