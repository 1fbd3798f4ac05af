"""edgespec inspect"""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Annotated

from rich.console import Console
from typer import Argument

from edgespec.backends.choice import Hardware
from edgespec.bundle.architecture import Convolution, DeltaNet, Experts, FeedForward, Mixer
from edgespec.bundle.kinds import kind_of
from edgespec.bundle.layout import part_of
from edgespec.cli.flags import AsJson
from edgespec.cli.terminal import progress_display
from edgespec.errors import EdgespecError
from edgespec.finding import find_bundle, find_source
from edgespec.names import locate
from edgespec.report.contents import (
    Contents,
    ForeignContents,
    ModelContents,
    read_contents,
    read_foreign_contents,
)
from edgespec.report.render.printing import Facts, print_facts
from edgespec.report.render.wording import counted, percent, printable, size

_MOST_NAMES = 24  # beyond that, matrices are named without their layers


def inspect(
    source: Annotated[str, Argument(metavar="MODEL", help="Any that run takes.")],
    as_json: AsJson = False,
) -> None:
    """Show what is in a bundle and what a token costs, and check its files' hashes."""
    with progress_display() as progress:
        found = locate(source, progress)
    if kind_of(found) in ("gguf", "optimum"):
        _show_foreign(read_foreign_contents(find_source(found, Hardware())), as_json)
        return
    with progress_display() as progress:
        contents = read_contents(find_bundle(found, progress))
    if as_json:
        print(json.dumps(dataclasses.asdict(contents), indent=2))
    else:
        console = Console()
        print_facts(console, "Target", _model_facts(contents.target))
        if contents.draft:
            print_facts(console, "Draft", _draft_facts(contents, contents.draft))
        if contents.skippable:
            print_facts(console, "Early exit", _early_exit_facts(contents))
        print_facts(console, "Export settings", list(contents.settings.items()))
        print_facts(console, "Bundle", _bundle_facts(contents))
    if contents.damaged:
        names = printable(", ".join(contents.damaged))
        raise EdgespecError(f"{contents.folder} is damaged: wrong hash for {names}")


def _show_foreign(contents: ForeignContents, as_json: bool) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(contents), indent=2))
        return
    for role, model in (("Target", contents.target), ("Draft", contents.draft)):
        if model:
            head = f"trimmed to {model.trimmed_rows:,} rows" if model.trimmed_rows else "whole"
            facts = [
                ("Source", model.source),
                ("Context", f"{model.context:,} tokens"),
                ("Vocabulary", f"{model.vocabulary:,}"),
                ("Head", head),
                ("Weights", f"{size(model.file_bytes)}, mostly {model.precision}"),
                ("Read a token", size(model.pass_bytes(model.trimmed_rows))),
            ]
            if role == "Target":
                facts.append(("Backend", f"{contents.backend}, because {contents.backend_reason}"))
            print_facts(Console(), role, facts)


def _early_exit_facts(contents: Contents) -> Facts:
    halves = ("attention", "feed-forward")
    first = ", ".join(f"{halves[s % 2]} {s // 2}" for s in contents.skippable[:6])
    rank = contents.adapter_rank
    return [
        ("Skipped first", first),
        ("Adapters", f"{len(contents.skippable)} of rank {rank}" if rank else "none"),
        *(
            (
                f"{loss.method} at {loss.speedup:.2f}x",
                f"the same top token {percent(loss.agreement)} of the time, KL {loss.kl:.2f}",
            )
            for loss in contents.early_exit_losses
        ),
    ]


def _model_facts(model: ModelContents) -> Facts:
    shape = model.architecture
    windows = [f"{layer.window:,} tokens" if layer.window else "none" for layer in shape.layers]
    heads, widths = list(map(_mixer, shape.mixers)), list(map(_ffn, shape.ffns))
    kv_bits = [
        f"{key}-bit keys and {value}-bit values" if layer in shape.cached else "none"
        for layer, (key, value) in enumerate(model.kv_bits)
    ]
    why_none = model.why_no_graph
    on_onnx = f"{model.onnx_kv_bits} bits on the CPU, 32 on other providers"
    kv_bytes = [f"{size(count)} on {name}" for name, count in model.kv_bytes_a_token.items()]
    precise = ""
    if any(4 in pair for pair in model.kv_bits):
        precise = "; the first and latest tokens keep 8 bits"
    weights: list[str] = [model.weights]
    for precision in sorted(set(model.other_precisions.values())):
        names = [name for name, other in model.other_precisions.items() if other == precision]
        shown = names if len(names) <= _MOST_NAMES else dict.fromkeys(map(part_of, names))
        weights.append(f"{precision} in {', '.join(shown)}")
    return [
        ("Source", model.source),
        ("Parameters", f"{model.parameters:,}"),
        ("Layers", f"{len(shape.layers)}: hidden {shape.hidden}, feed-forward {_by_layer(widths)}"),
        ("Activation", shape.activation),
        ("Attention", _by_layer(heads)),
        ("Context", f"{shape.context:,} tokens"),
        ("Window", _by_layer(windows)),
        ("Vocabulary", f"{shape.vocabulary:,}, {'tied' if model.tied_head else 'untied'} head"),
        ("Weights", "; ".join(weights)),
        ("Read a token", size(model.bytes_a_token)),
        ("KV on native", _by_layer(kv_bits) + precise),
        *([] if why_none else [("KV on onnx", on_onnx)]),
        *([("Draft head", "its own MTP layer")] if shape.mtp else []),
        ("KV a token", ", ".join(kv_bytes)),
        (
            "ONNX graphs",
            ", ".join(model.graphs.values())
            or "none" + (f", since {why_none}" if why_none else ""),
        ),
        ("Licences", ", ".join(model.licences) or "none came with the checkpoint"),
    ]


def _mixer(block: Mixer) -> str:
    if isinstance(block, Convolution):
        return f"a convolution over {block.taps} tokens"
    if isinstance(block, DeltaNet):
        return f"the delta rule, {block.value_heads} heads of {block.key_dim} by {block.value_dim}"
    cache = (
        f"{block.kv_heads} for KV" if block.kv_source is None else f"layer {block.kv_source}'s KV"
    )
    return f"{block.heads} heads of {block.head_dim}, {cache}"


def _ffn(block: FeedForward) -> str:
    if not isinstance(block, Experts):
        return str(block.intermediate)
    shared = f", and a shared one of {block.shared}" if block.shared else ""
    return f"{block.used} of {block.count} experts of {block.intermediate}{shared}"


def _draft_facts(contents: Contents, draft: ModelContents) -> Facts:
    share = percent(draft.bytes_a_token / contents.target.bytes_a_token)
    head = "whole"
    if draft.trimmed_head_rows:
        saved = percent(1 - draft.bytes_a_token / draft.untrimmed_bytes_a_token)
        head = f"trimmed to {draft.trimmed_head_rows:,} rows, which saves {saved} of a pass's bytes"
    agreement = "not measured"
    if contents.draft_agreement is not None:
        agreement = f"{percent(contents.draft_agreement)} of first choices are the target's"
    curve = [f"{percent(share)} at {minutes:.1f}" for minutes, share in contents.draft_fitting]
    return [
        *_model_facts(draft),
        ("Tokens", "its own" if contents.draft_has_own_tokens else "the target's"),
        ("Head", head),
        ("Cost", f"{share} of the target's bytes a pass"),
        ("Agreement", agreement),
        ("Fitting", f"held-out agreement by minutes: {', '.join(curve)}" if curve else "none"),
    ]


def _bundle_facts(contents: Contents) -> Facts:
    files = counted(len(contents.files), "file")
    damage = f"DAMAGED: {', '.join(contents.damaged)}"
    return [
        ("Folder", contents.folder),
        ("Format", f"version {contents.version}"),
        ("Size", f"{size(sum(contents.files.values()))} in {files}"),
        ("Draft model", contents.draft.source if contents.draft else "none"),
        ("Token tables", "yes" if contents.calibrated else "none"),
        ("Chat template", "yes" if contents.chat_template else "none"),
        ("Integrity", "every hash matches" if contents.intact else damage),
    ]


def _by_layer(values: Sequence[str]) -> str:
    """Each value with the layers that have it, such as "none (layers 0-2, 5)"."""
    spans: dict[str, list[str]] = {}
    for value, run in itertools.groupby(range(len(values)), values.__getitem__):
        first, *rest = run
        spans.setdefault(value, []).append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(spans) == 1:
        return values[0]
    return "; ".join(f"{value} (layers {', '.join(runs)})" for value, runs in spans.items())
