"""`--format genai`: a folder that stock onnxruntime-genai opens, with a bundle's very weights."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from edgespec.bundle.manifest import Bundle
from edgespec.bundle.ownership import list_written
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.onnx import genai
from edgespec.export.onnx.graphs import FUSED_HEAD_MULTIPLE
from edgespec.text.description import as_json, read_description

_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"
_USUAL_LENGTH = 4096  # it allocates the whole cache for `max_length` at once


def check_writable(checkpoint: Checkpoint) -> None:
    a = checkpoint.architecture
    reason, caches = a.why_no_graph(), {(m.kv_heads, m.head_dim) for m in a.attention.values()}
    if not reason and len(caches) > 1:
        reason = "its layers' caches differ in shape"
    elif not reason and a.head_dim % FUSED_HEAD_MULTIPLE:
        reason = f"its head_dim is no multiple of {FUSED_HEAD_MULTIPLE}"
    elif not reason and not checkpoint.codec.stop_tokens:
        reason = "it has no end token"
    if reason:
        raise EdgespecError(
            f"{checkpoint.name} cannot be written for onnxruntime-genai, since {reason}"
        )


def write_genai_folder(bundle: Bundle, source: Checkpoint, folder: Path) -> None:
    """The weights and licences are moved out of the bundle."""
    model = bundle.manifest.target
    for file in bundle.held.values():
        file.close()
    (bundle.folder / model.weights).rename(folder / _WEIGHTS)
    if (licences := bundle.folder / "licences").is_dir():
        shutil.move(licences, folder)
    (folder / _GRAPH).write_bytes(genai.genai_graph(dataclasses.replace(model, weights=_WEIGHTS)))
    (folder / "tokenizer.json").write_bytes(as_json(read_description(source.tokenizer_file)))
    for name, settings in ("genai_config", _config(source)), ("tokenizer_config", _text(source)):
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    list_written(folder)


def _config(source: Checkpoint) -> dict[str, Any]:
    a, codec = source.architecture, source.codec
    ids, first = {token.text: id for id, token in codec.tokenizer.added.items()}, a.attention[0]
    decoder = {
        "filename": _GRAPH,
        "session_options": {"provider_options": []},
        "hidden_size": a.hidden,
        "head_size": first.head_dim,
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.kv_heads,
        "num_hidden_layers": len(a.layers),
        "inputs": genai.INPUTS,
        "outputs": genai.OUTPUTS,
    }
    model = {"type": "llama", "decoder": decoder, "context_length": a.context}
    model |= {"vocab_size": a.vocabulary, "eos_token_id": list(codec.stop_tokens)}
    for kind in ("bos", "pad"):
        spelling = source.special_tokens.get(f"{kind}_token", "")
        model[f"{kind}_token_id"] = ids.get(spelling, codec.stop_tokens[0])
    search = {"max_length": min(a.context, _USUAL_LENGTH), "past_present_share_buffer": True}
    advice = {name: value for name, value in codec.sampling.items() if name != "min_p"}
    return {"model": model, "search": search | {"do_sample": False} | advice}


def _text(source: Checkpoint) -> dict[str, Any]:
    tokenizer = source.codec.tokenizer
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": source.architecture.context,
        "add_bos_token": len(tokenizer.encode("a", True)) > len(tokenizer.encode("a", False)),
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        **source.special_tokens,
    }
    return settings | ({"chat_template": source.chat_template} if source.chat_template else {})
