"""A model's drafters, and all that they and the planner have learnt from answer to answer."""

import time
from collections.abc import Callable, Collection, Sequence

from edgespec.backends.contract import Backend
from edgespec.bundle.tables import Tables
from edgespec.errors import UsageError
from edgespec.runtime.early_exit import Depths
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.settings import Settings
from edgespec.runtime.speculate.acceptance import VIEWS, Acceptance, Ranker
from edgespec.runtime.speculate.costs import costs_of
from edgespec.runtime.speculate.drafters.contract import Drafter
from edgespec.runtime.speculate.drafters.model_drafter import ModelDrafter
from edgespec.runtime.speculate.drafters.recycling import RecyclingDrafter
from edgespec.runtime.speculate.drafters.shallow import shallow_drafter
from edgespec.runtime.speculate.drafters.suffix import SuffixDrafter
from edgespec.runtime.speculate.kept_tables import KeptTables
from edgespec.runtime.speculate.planner import Planner

_LACKING = {
    "draft": "speculate names the draft, but there is none: give one with --draft",
    "self": "speculate=self needs a bundle that says which layers to skip, on the native or "
    "onnx backend: export the model again",
}


class Speculation:
    def __init__(
        self,
        target: Backend,
        tables: Tables | None,
        draft: ModelDrafter | None,
        depths: Depths | None,
        clock: Callable[[], float] = time.perf_counter,
        kept: KeptTables | None = None,
    ) -> None:
        self.target, self.draft, self.clock, self._kept = target, draft, clock, kept
        self.tables = SuffixDrafter(), RecyclingDrafter(tables)
        if kept:
            kept.teach(*self.tables)
        offered = {"suffix": self.tables[0], "recycle": self.tables[1], "draft": draft}
        self.drafters: dict[str, Drafter] = {name: each for name, each in offered.items() if each}
        self.offer_self(depths)
        self.costs = costs_of(target)
        self._acceptance = {
            (sampled, view): Acceptance(sampled=sampled, view=view)
            for sampled in (False, True)
            for view in VIEWS
        }

    def offer_self(self, depths: Depths | None) -> None:
        if drafter := shallow_drafter(self.target, depths):
            self.drafters["self"] = drafter

    def check(self, settings: Settings) -> None:
        for name in _LACKING.keys() & settings.named_drafters - self.drafters.keys():
            raise UsageError(_LACKING[name])

    def plan(
        self,
        sequence: CachedSequence,
        settings: Settings,
        sampler: Sampler,
        stop_tokens: Collection[int],
        history: Sequence[int],
        *,
        known: int,
        prefill_seconds: float,
    ) -> Planner | None:
        """Start an answer. The first `known` tokens of `history` were in the cache already."""
        auto = settings.speculate == "auto"
        is_lossless = self.target.batch_invariant and settings.early_exit is None
        if settings.speculate == "off" or (auto and not (is_lossless or settings.near_ties)):
            return None
        names = [name for name in self.drafters if auto or name in settings.named_drafters]
        own = self.drafters["self"].budget if "self" in names else None
        if own and ("draft" in names or (auto and not own.promising)):
            names.remove("self")  # a model of its own is far cheaper
        for name in names:
            if name not in sequence.drafters:
                sequence.drafters[name] = self.drafters[name].for_sequence(sequence)
            sequence.drafters[name].begin(history, 0 if sequence.is_restored else known)
        sequence.is_restored = False
        drafters: list[Drafter] = [sequence.drafters[name] for name in names]
        view = next((drafter.view for drafter in drafters if drafter.budget), Drafter.view)
        free, drafted = (self._acceptance[sampler.noise is not None, v] for v in ("free", view))
        tables = [drafter for drafter in drafters if not drafter.budget]
        return Planner(
            self.target,
            drafters,
            Ranker(tables, free, drafted, sampler, stop_tokens, alone=tables == drafters),
            self.costs,
            self.clock,
            prefill_seconds=prefill_seconds,
            prefilled=len(history) - known,
            hopeful="self" in names and not auto,
        )

    def reset(self) -> None:
        """Forget the text since loading. The cost of a pass is the device's, so it stays."""
        for drafter in self.drafters.values():
            drafter.reset()
        if self._kept:
            self._kept.teach(*self.tables)
        for acceptance in self._acceptance.values():
            acceptance.reset()
