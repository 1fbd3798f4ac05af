"""Fetches from the Hugging Face hub only the files that an export reads."""

import contextlib
import functools
from pathlib import Path

from edgespec.bundle.hub_names import HubName, hub_name
from edgespec.bundle.kinds import Name
from edgespec.bundle.ownership import is_licence
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.listing import (
    INDEX_NAME,
    SINGLE_NAME,
    check_listing,
    check_weight_files,
    two_models_refusal,
)
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.shards import shard_names
from edgespec.export.hf.tokens import TOOL_TEMPLATE
from edgespec.names import hub
from edgespec.names.downloads import note_use
from edgespec.progress import Progress, silent

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
)


def latest_revision(source: Name) -> str | None:
    """None if the hub does not say, as when there is no network."""
    with contextlib.suppress(ImportError):
        return _listing(source, hub.REVISION_SECONDS)[1].commit
    return None


def config(source: Name) -> Path:
    """The model's config.json, from the hub's cache if it is there."""
    model, listing = _listing(source, hub.REVISION_SECONDS)
    if cached := _cached_config(model):
        return cached
    if listing.error:
        raise hub.refusal(model, listing.error) from listing.error
    return hub.fetch(model, "config.json")


def download(source: Name, progress: Progress = silent, *, is_head: bool = False) -> Path:
    """The model's folder in the hub's cache. With no network, the copy that is already there."""
    model, listing = _listing(source, hub.LISTING_SECONDS)
    if listing.error:
        if cached := _cached_config(model):
            note_use(hub.repository_folder(model), str(model), [cached])
            return cached.parent
        raise hub.refusal(model, listing.error) from listing.error

    hub_id, names, fetch = str(model), listing.files, functools.partial(hub.fetch, model)
    (check_weight_files if is_head else check_listing)(names, hub_id)
    config = fetch("config.json")
    if not is_head:  # refuse an unsupported model before its gigabytes arrive
        read_architecture(*decoder_settings(Settings(read_json(config), f"{hub_id}/config.json")))
    weights = shard_names(fetch(INDEX_NAME)) if INDEX_NAME in names else []
    if SINGLE_NAME in names:
        if shards := names.intersection(weights) - {SINGLE_NAME}:
            raise two_models_refusal(hub_id, min(shards), True)
        weights = [SINGLE_NAME]
    for name in sorted(name for name in names if name in _SMALL_FILES or is_licence(name)):
        fetch(name)
    for name in weights:
        fetch(name, progress)
    return config.parent


def _cached_config(model: HubName) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # the library takes it for no id
        cached = try_to_load_from_cache(model.repo, "config.json", **hub.at_revision(model))
        return Path(cached) if isinstance(cached, str) else None
    return None


def _listing(source: Name, seconds: float) -> tuple[HubName, hub.Listing]:
    model = hub_name(source)
    assert model, "only a hub name is sent to the hub"
    return model, source.listing if isinstance(source, hub.Listed) else hub.ask(model, seconds)
