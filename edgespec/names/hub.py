"""Asks the Hugging Face hub, and downloads into its cache. Its library is imported on first use."""

import inspect
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.bundle.hub_names import HubName
from edgespec.errors import EdgespecError
from edgespec.names.downloads import recording
from edgespec.progress import Progress, silent

LISTING_SECONDS = 15
REVISION_SECONDS = 3  # each load of a cached model waits for this


@dataclass(frozen=True)
class Listing:
    """The hub's answer about a revision, or why there was none."""

    info: Any = None
    error: Exception | None = None

    @property
    def commit(self) -> str | None:
        return self.info.sha if self.info else None

    @property
    def files(self) -> set[str]:
        return {sibling.rfilename for sibling in self.info.siblings or ()}


class Listed(str):
    """A checkpoint's name, with the hub's answer about it."""

    listing: Listing


def ask(name: HubName, seconds: float) -> Listing:
    import huggingface_hub as hub

    try:
        return Listing(hub.model_info(name.repo, timeout=seconds, **at_revision(name)))
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        return Listing(error=error)


def at_revision(name: HubName) -> dict[str, Any]:
    return {"revision": name.revision} if name.revision else {}


def refusal(name: HubName, error: Exception) -> EdgespecError:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return EdgespecError(f"{name} is neither a folder nor a Hugging Face id")
    if isinstance(error, errors.GatedRepoError):
        return EdgespecError(
            f"{name.repo} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return EdgespecError(f"{name.repo} has no branch, tag or commit {name.revision or 'main'}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return EdgespecError(
            f"{name} is neither a folder nor a model on the Hugging Face hub "
            "(a private one needs `hf auth login`)"
        )
    return EdgespecError(
        f"{name} is not a folder, and the Hugging Face hub did not give it: {_gist(error)}"
    )


def repository_folder(name: HubName) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{name.repo.replace('/', '--')}"


def fetch(name: HubName, file: str, progress: Progress = silent) -> Path:
    """The file in the hub's cache, noted as a part of the model with this name."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    stage, keywords = f"Downloading {file}", at_revision(name)
    if progress is not silent and "tqdm_class" in inspect.signature(hub.hf_hub_download).parameters:
        keywords["tqdm_class"] = _bar(progress, stage)  # older releases show only their own
    with recording(repository_folder(name), str(name), file) as record:
        try:
            # The branch, not the commit, so that the cache can later resolve it offline.
            path = Path(hub.hf_hub_download(name.repo, file, **keywords))
        except errors.GatedRepoError as error:
            raise refusal(name, error) from error
        except Exception as error:
            raise EdgespecError(f"cannot download {file} of {name}: {_gist(error)}") from error
        record(path)
    return path


def _bar(progress: Progress, stage: str) -> type:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or its thread would outlive the download

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            unseen = {"file": io.StringIO(), "disable": False, "leave": True}
            super().__init__(*arguments, **keywords | unseen)  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:
                progress(stage, self.n / self.total)

    return Bar


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
