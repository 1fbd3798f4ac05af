"""Tells a trained draft head's checkpoint from a model's."""

from pathlib import Path

from edgespec.bundle.kinds import Name, hub_id
from edgespec.errors import EdgespecError
from edgespec.export.hf import assistant, hub
from edgespec.export.hf.eagle import read_eagle
from edgespec.export.hf.settings import Settings, read_json
from edgespec.sources import DraftHead, Source


def head_settings(source: Name) -> Settings | None:
    """None for a checkpoint that is no head, or that opening will find fault with."""
    try:
        path = hub.config(source) if hub_id(source) else Path(source).expanduser() / "config.json"
        config = Settings(read_json(path), f"{source}/config.json")
    except (EdgespecError, ImportError, RuntimeError, ValueError):
        return None
    return config if config.has("draft_vocab_size") or _is_assistant(config) else None


def read_checkpoint_head(source: Name, target: Source) -> DraftHead:
    config = head_settings(source)
    assert config
    return (assistant.read_assistant if _is_assistant(config) else read_eagle)(
        source, config, target
    )


def _is_assistant(config: Settings) -> bool:
    return config.values.get("model_type") in assistant.KINDS
