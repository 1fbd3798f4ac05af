"""Holds a model to `max_memory` as it is loaded."""

from dataclasses import dataclass

from edgespec.bundle.layout import with_cache
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.weight_file import rounding_bytes
from edgespec.runtime.footprint import Footprint
from edgespec.sources import EagleHead, Source

NEEDS_NATIVE = "max_memory needs the native backend, since other engines' memory is their own"


@dataclass
class MemoryLimit:
    most: float
    _has_exported: bool = False

    def before_export(self, name: object, effort: str) -> None:
        if effort != "none" or self.most < rounding_bytes():
            raise EdgespecError(
                f"{name} must be exported once, which may take more than max_memory: first load "
                f"it with no limit, or run edgespec pull with --effort {effort}"
            )
        self._has_exported = True

    def fit(
        self,
        target: Source,
        draft: Source | None,
        context: int | None,
        kv: str | None,
        has_folder: bool,
    ) -> tuple[int, int]:
        """The context, and how many conversations may be held."""
        sources = [target, *filter(None, [draft := draft or target.draft])]
        if len(models := [s.tensors.description for s in sources if s.tensors]) < len(sources):
            raise UsageError(NEEDS_NATIVE)
        models[0] = with_cache(models[0], kv) if kv else models[0]
        embedding = draft.embedding if isinstance(draft, EagleHead) else None
        footprint = Footprint(
            models,
            draft.facts.head_row_bytes if draft else 0,
            0 if embedding is None else embedding.nbytes,
            has_folder,
            self._has_exported,
        )
        return footprint.fit(self.most, context)
