"""The model card of an export, with the front matter that the Hugging Face hub reads."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from edgespec.bundle.hub_names import hub_name
from edgespec.bundle.manifest import Manifest, StoredModel
from edgespec.bundle.ownership import CARD_NAME, sealed_card
from edgespec.errors import UsageError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.recipe import Recipe
from edgespec.files import read_text
from edgespec.gguf import keys
from edgespec.gguf.header import read_header

_MAX_CARD_BYTES = 4 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_IDENTIFIER = re.compile(r"[\w.+-]{1,100}", re.ASCII)
_LICENCE_FORMS = {
    "license": _IDENTIFIER,
    "license_name": _IDENTIFIER,
    "license_link": re.compile(r"https://[!-~]{1,500}"),
}

_RUNNING = """## Run it

Install edgespec. `MODEL` is this folder's path, or its id on the hub, as in `owner/repo`.

```sh
edgespec run MODEL "Why is the sky blue?"
```

```python
import edgespec

with edgespec.load("MODEL") as model:
    print(model.generate("Why is the sky blue?").answer)
```"""


def write_card(
    folder: Path, recipe: Recipe, manifest: Manifest, target: Checkpoint, draft: Checkpoint | None
) -> None:
    """Call it last: nothing lists the card, so that its owner may edit or remove it."""
    is_gguf = (folder / keys.TARGET_NAME).exists()
    on_hub = hub_name(recipe.target)
    name = _as_code(on_hub.repo if on_hub else _last_step(target))
    front: dict[str, Any] = {}
    if on_hub:
        front["base_model"] = on_hub.repo
        front["base_model_relation"] = "finetune" if recipe.lora else "quantized"
    front |= _licence(target) | {"library_name": "edgespec", "pipeline_tag": "text-generation"}
    formats = ["gguf"] if is_gguf else ["onnx"] if manifest.target.graphs else []
    front["tags"] = ["edgespec", "speculative-decoding", *formats]
    form = "GGUF files, which llama.cpp runs too" if is_gguf else "a bundle"
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {name} for edgespec",
        f"This is {name}, exported as {form}. edgespec runs language models on laptops and "
        "phones, with speculative decoding.",
        "## Precision",
        "\n".join(f"- {line}" for line in _precision(recipe, manifest)),
        "## Speculation",
        "\n".join(f"- {line}" for line in _speculation(recipe, manifest, draft)),
        _RUNNING,
        "## Licence",
        _terms(folder, "target", target) + (f"\n{_terms(folder, 'draft', draft)}" if draft else ""),
    ]
    (folder / CARD_NAME).write_bytes(sealed_card("\n\n".join(parts) + "\n\n"))


def _precision(recipe: Recipe, manifest: Manifest) -> Iterator[str]:
    yield f"The matrices: {_matrices(manifest.target)}."
    if recipe.lora:
        yield "A LoRA adapter was merged into them."
    if conversion := manifest.settings.get("conversion"):
        yield f"The source was a GGUF file, and any loss of its own remains. Its {conversion}."
    elif {t.precision for t in manifest.target.tensors.values()} <= {"f16", "f32"}:
        yield "They are not quantised. Rounding to float16 can still change an answer slightly."
    else:
        yield "**The export is lossy**: answers can differ from the source model's."
    if recipe.calibration_tokens:
        text = "its maker's own text" if recipe.calibration else "built-in, model-written prompts"
        yield f"It was calibrated on {text}, with `--effort {recipe.effort}`."
    else:
        yield "It was not calibrated."


def _matrices(model: StoredModel) -> str:
    counts = Counter(t.precision for t in model.tensors.values() if len(t.shape) > 1)
    return ", ".join(f"{count} in {precision}" for precision, count in counts.most_common())


def _speculation(recipe: Recipe, manifest: Manifest, draft: Checkpoint | None) -> Iterator[str]:
    yield "On the `native` backend, speculation loses nothing more: it changes only the speed."
    if draft:
        on_hub = None if draft.folder.is_file() else hub_name(draft.name)
        yield f"The draft model is {_as_code(on_hub.repo if on_hub else _last_step(draft))}."
    if recipe.tables_from_calibration:
        yield "The drafting tables hold runs of the calibration text, which can be read back."
    if recipe.calibration and manifest.speculation and manifest.speculation.fitting:
        yield "The draft was fitted to the calibration text, and may repeat parts of it."


def _terms(folder: Path, role: str, source: Checkpoint) -> str:
    stated = _licence(source)
    name = stated.get("license_name") or stated.get("license")
    line = f"- The {role} keeps its source's licence"
    line += f", {_as_code(name)}." if name else ", which export did not find named."
    if (folder / "licences" / role).is_dir():
        line += f" The source's own files are in `licences/{role}`."
    return line


def _licence(source: Checkpoint) -> dict[str, str]:
    """Only values of a form that the hub takes, since it refuses a whole upload for one other."""
    if source.folder.is_file():
        metadata = read_header(source.folder).metadata
        stated = {key: metadata.get(f"general.{key.replace('_', '.')}") for key in _LICENCE_FORMS}
    else:
        stated = _front_matter(source.folder / CARD_NAME)
    found = {}
    for key, form in _LICENCE_FORMS.items():
        value = stated.get(key)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, str) and form.fullmatch(value):
            found[key] = value if key == "license_link" else value.lower()
    return found


def _front_matter(card: Path) -> dict[str, Any]:
    """Empty where there is none that can be read: that is no reason to fail an export."""
    try:
        with card.open("rb") as file:
            block = _FRONT_MATTER.match(read_text(file, CARD_NAME, _MAX_CARD_BYTES))
        values = yaml.load(block[1], yaml.BaseLoader) if block else None  # every value is text
    except (OSError, UsageError, yaml.YAMLError, RecursionError):
        return {}
    return values if isinstance(values, dict) else {}


def _last_step(source: Checkpoint) -> str:
    """A GGUF file's name for itself is often the path that it was converted from."""
    return re.split(r"[/\\]", source.name.rstrip("/\\"))[-1]


def _as_code(name: str) -> str:
    """Markdown takes all inside a code span as text."""
    shown = "".join(c if c.isprintable() and c != "`" else " " for c in name[:200])
    return f"`{shown.strip() or 'model'}`"
