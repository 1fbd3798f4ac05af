"""edgespec estimate"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from edgespec.bundle.layout import KV_MODES, with_cache
from edgespec.cli.flags import AsJson
from edgespec.cli.terminal import progress_display
from edgespec.options import check_choice, check_integer
from edgespec.report.render.printing import print_facts
from edgespec.report.render.wording import size

_USUAL_CONTEXT = 512


def estimate(
    model: Annotated[str, Argument(metavar="MODEL", help="Any that the native backend runs.")],
    device: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="What doctor --json wrote on another device. By default, this one."
        ),
    ] = None,
    context: Annotated[
        int | None, Option(help=f"The tokens in prompt and answer. By default, {_USUAL_CONTEXT}.")
    ] = None,
    kv: Annotated[str | None, Option(help="The KV cache, as for run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Forecast a model's speed and memory on a device, without loading its weights."""
    from edgespec.report.estimate.describing import describe
    from edgespec.report.estimate.forecast import forecast, types_of
    from edgespec.report.estimate.profile import own_profile, read_profile

    if kv is not None:
        check_choice("--kv", kv, KV_MODES)
    with progress_display() as progress:
        target, *draft = describe(model, progress)
    longest, types = target.architecture.context, types_of(target)
    context = min(_USUAL_CONTEXT, longest) if context is None else context
    check_integer("--context", context, 1, longest)
    profile = read_profile(device, types) if device else own_profile(types)
    found = forecast([with_cache(target, kv) if kv else target, *draft], profile, context)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
        return
    memory = " to ".join(map(size, found.peak_bytes))
    if found.device_bytes:
        memory += f", of the device's {size(found.device_bytes)}"
    facts = [
        ("Model", found.model),
        ("CPU", found.cpu),
        ("Context", f"{found.context:,} tokens"),
        ("Plain decoding", _speed(*found.tokens_per_second)),
        ("Prefill", _speed(*found.prefill_tokens_per_second)),
        ("Peak memory", memory),
    ]
    print_facts(Console(), "Estimate", facts)


def _speed(low: float, high: float) -> str:
    digits = int(low < 10)
    return f"{low:,.{digits}f} to {high:,.{digits}f} tokens a second"
