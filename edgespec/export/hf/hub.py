"""Fetches from the Hugging Face hub only the files that an export reads."""

from pathlib import Path

from edgespec.bundle.ownership import is_licence
from edgespec.errors import EdgespecError
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.listing import INDEX_NAME, SINGLE_NAME, check_listing, two_models_refusal
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.shards import shard_names

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_LISTING_SECONDS = 15
_REVISION_SECONDS = 3  # each load of a cached model waits for this


def latest_revision(hub_id: str) -> str | None:
    """None if the hub does not say, as when there is no network."""
    try:
        import huggingface_hub as hub

        return hub.model_info(hub_id, timeout=_REVISION_SECONDS).sha
    except Exception:  # the hub's HTTP library, and so its errors, vary by version
        return None


def download(hub_id: str) -> Path:
    """The model's folder in the hub's cache. With no network, the copy that is already there."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        listing = hub.model_info(hub_id, timeout=_LISTING_SECONDS)
    except errors.HFValidationError as error:
        raise EdgespecError(f"{hub_id} is neither a folder nor a Hugging Face id") from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        cached = hub.try_to_load_from_cache(hub_id, "config.json")
        if isinstance(cached, str):
            return Path(cached).parent
        if isinstance(error, errors.RepositoryNotFoundError):
            raise EdgespecError(
                f"{hub_id} is neither a folder nor a model on the Hugging Face hub "
                "(a private one needs `hf auth login`)"
            ) from error
        raise EdgespecError(
            f"{hub_id} is not a folder, and the Hugging Face hub did not give it: {_gist(error)}"
        ) from error

    def fetch(name: str) -> Path:
        try:
            # The branch, not the commit, so that the cache can later resolve it offline.
            return Path(hub.hf_hub_download(hub_id, name))
        except errors.GatedRepoError as error:
            raise EdgespecError(
                f"{hub_id} is gated: accept its terms on huggingface.co, then run `hf auth login`"
            ) from error
        except Exception as error:
            raise EdgespecError(f"cannot download {name} of {hub_id}: {_gist(error)}") from error

    names = {sibling.rfilename for sibling in listing.siblings or ()}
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


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
