"""Reads the files beside a graph that optimum exported, which are those of a checkpoint."""

from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.export.hf import tokens
from edgespec.export.hf.settings import Settings, read_json
from edgespec.sources import Facts, OptimumFolder
from edgespec.text.codec import TextCodec
from edgespec.text.template import ChatTemplate
from edgespec.text.tokenizer import load_tokenizer


def read_optimum_folder(folder: Path) -> OptimumFolder:
    graphs = sorted(folder.glob("model.onnx")) or sorted(folder.glob("*.onnx"))
    if len(graphs) != 1:
        raise EdgespecError(f"{folder} has several ONNX files, and none is model.onnx")
    config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))

    def size(key: str, older_key: str) -> int:
        return config.integer(older_key if config.has(older_key) else key)

    vocabulary, hidden = config.integer("vocab_size"), size("hidden_size", "n_embd")
    heads = size("num_attention_heads", "n_head")
    tokenizer = tokens.read_tokenizer_file(folder)
    ids = tokens.read_token_ids(tokenizer, vocabulary)
    template = tokens.read_chat_template(folder)
    codec = TextCodec(
        load_tokenizer(tokenizer),
        ChatTemplate(template, tokens.read_special_tokens(folder)) if template else None,
        tokens.read_stop_tokens(folder, [config], ids, vocabulary),
        vocabulary,
        tokens.read_sampling(folder),
    )
    # The graph is not parsed, so its name and its files' sizes have to tell what a pass reads.
    precision, weight_bytes = ("int8", 1) if "quantized" in graphs[0].name else ("f32", 4)
    file_bytes = sum(
        p.stat().st_size for p in folder.iterdir() if p.name.startswith(graphs[0].name)
    )
    tables = 1 if config.flag("tie_word_embeddings") else 2
    body_bytes = max(file_bytes - tables * vocabulary * hidden * weight_bytes, weight_bytes)
    facts = Facts(
        source=folder.resolve().name,
        vocabulary=vocabulary,
        hidden=hidden,
        context=size("max_position_embeddings", "n_positions"),
        precision=precision,
        file_bytes=file_bytes,
        body_bytes=body_bytes,
        head_row_bytes=hidden * weight_bytes,
        body_weights=body_bytes // weight_bytes,
    )
    head_shape = (
        config.integer("num_key_value_heads", heads),
        config.integer("head_dim", hidden // heads),
    )
    return OptimumFolder(folder, graphs[0], facts, codec, tokenizer, head_shape)
