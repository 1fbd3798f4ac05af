"""Reads the checkpoint of a Gemma 4 assistant."""

from pathlib import Path

from edgespec.bundle.kinds import Name, hub_id
from edgespec.bundle.manifest import Precision
from edgespec.export.hf import hub
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.listing import check_weight_files
from edgespec.export.hf.parts import Part, StoredTensors, find_parts
from edgespec.export.hf.settings import Settings
from edgespec.export.weight_file import rounded_as_read
from edgespec.quant.search import Floats
from edgespec.sources import AssistantHead, Source

KINDS = ("gemma4_assistant", "gemma4_unified_assistant")
PRECISION: Precision = "int8"


def read_assistant(source: Name, config: Settings, target: Source) -> AssistantHead:
    """It is rounded to 8 bits as it is loaded. VocabTrim stands in for its clusters."""
    text = config.section("text_config")
    own = {"model_type": "gemma4_text", "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    own["tie_word_embeddings"] = config.flag("tie_word_embeddings", True)
    family, text = decoder_settings(Settings({**text.values, **own}, text.where))
    width = config.integer("backbone_hidden_size", 1536)
    a, ends = AssistantHead.fitted(source, read_architecture(family, text), width, target)

    folder = hub.download(source, is_head=True) if hub_id(source) else Path(source).expanduser()
    check_weight_files([path.name for path in folder.iterdir()], folder)
    parts = find_parts(stored := StoredTensors(folder, config), family, text, a)
    for name, side in (("fuse", "pre"), ("unfuse", "post")):
        rows = stored.take(f"{side}_projection.weight", ends[name], ends[name][1])
        parts[name] = Part(rows, 0, ends[name])
    stored.refuse_unused()
    if "head" in parts:  # its own embedding is never looked up
        parts["embedding"] = parts.pop("head")

    def read(name: str, rows: slice) -> Floats:
        return parts[name].stored.read(rows.start, rows.stop - rows.start)

    shapes = {name: part.shape for name, part in parts.items()}
    matrices = {name: PRECISION for name, shape in shapes.items() if len(shape) == 2}
    name = hub_id(source) or folder.resolve().name
    return AssistantHead.of(folder, rounded_as_read(name, a, shapes, matrices, read), target)
