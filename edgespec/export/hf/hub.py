"""Fetches from the Hugging Face hub only the files that an export reads."""

import contextlib
import functools
from pathlib import Path

from edgespec.bundle.hub_names import HubName, hub_name
from edgespec.bundle.kinds import Name
from edgespec.bundle.ownership import is_licence
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.listing import INDEX_NAME, SINGLE_NAME, check_listing, two_models_refusal
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.shards import shard_names
from edgespec.names import hub
from edgespec.names.downloads import note_use

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def latest_revision(source: Name) -> str | None:
    """None if the hub does not say, as when there is no network."""
    with contextlib.suppress(ImportError):
        return _listing(source, hub.REVISION_SECONDS)[1].commit
    return None


def download(source: Name) -> Path:
    """The model's folder in the hub's cache. With no network, the copy that is already there."""
    from huggingface_hub import try_to_load_from_cache

    model, listing = _listing(source, hub.LISTING_SECONDS)
    if listing.error:
        with contextlib.suppress(ValueError):  # the library takes it for no id
            cached = try_to_load_from_cache(model.repo, "config.json", **hub.at_revision(model))
            if isinstance(cached, str):
                note_use(hub.repository_folder(model), str(model), [Path(cached)])
                return Path(cached).parent
        raise hub.refusal(model, listing.error) from listing.error

    hub_id, names, fetch = str(model), listing.files, functools.partial(hub.fetch, model)
    check_listing(names, hub_id)
    config = fetch("config.json")
    # Refuse an unsupported model before its gigabytes arrive.
    read_architecture(*decoder_settings(Settings(read_json(config), f"{hub_id}/config.json")))
    weights = shard_names(fetch(INDEX_NAME)) if INDEX_NAME in names else []
    if SINGLE_NAME in names:
        if shards := names.intersection(weights) - {SINGLE_NAME}:
            raise two_models_refusal(hub_id, min(shards), True)
        weights = [SINGLE_NAME]
    for name in (
        sorted(name for name in names if name in _SMALL_FILES or is_licence(name)) + weights
    ):
        fetch(name)
    return config.parent


def _listing(source: Name, seconds: float) -> tuple[HubName, hub.Listing]:
    model = hub_name(source)
    assert model, "only a hub name is sent to the hub"
    return model, source.listing if isinstance(source, hub.Listed) else hub.ask(model, seconds)
