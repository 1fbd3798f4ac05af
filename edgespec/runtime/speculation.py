"""A model's drafters, and all that they and the planner have learnt from answer to answer."""

from collections.abc import Collection, Sequence

from edgespec.bundle.tables import Tables
from edgespec.errors import UsageError
from edgespec.runtime.chances import Chances
from edgespec.runtime.costs import PassCosts
from edgespec.runtime.draft_budget import DraftBudget
from edgespec.runtime.drafters.contract import Drafter
from edgespec.runtime.drafters.draft_model import DraftModel
from edgespec.runtime.drafters.recycling import RecyclingDrafter
from edgespec.runtime.drafters.suffix import SuffixDrafter
from edgespec.runtime.guessing import Guesser
from edgespec.runtime.planner import Planner
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.settings import Settings


class Speculation:
    def __init__(self, tables: Tables | None, draft: DraftModel | None) -> None:
        self.drafters: dict[str, Drafter] = {
            "suffix": SuffixDrafter(),
            "recycle": RecyclingDrafter(tables),
        }
        self.draft = (draft, DraftBudget(draft)) if draft else None
        self.costs = PassCosts()
        self.chances = {
            (sampled, drafted): Chances(sampled=sampled, drafted=drafted)
            for sampled in (False, True)
            for drafted in (False, True)
        }

    def check(self, settings: Settings) -> None:
        if "draft" in settings.named_drafters and not self.draft:
            raise UsageError("speculate names the draft, but there is none: export with --draft")

    def plan(
        self,
        settings: Settings,
        sampler: Sampler,
        stop_tokens: Collection[int],
        history: Sequence[int],
        *,
        known: int,
        prompt_seconds: float,
    ) -> Planner | None:
        """Start an answer. The first `known` tokens of `history` were in the cache already."""
        if settings.speculate == "off":
            return None
        names = (
            {"draft", *self.drafters} if settings.speculate == "auto" else settings.named_drafters
        )
        drafters = [drafter for name, drafter in self.drafters.items() if name in names]
        for drafter in drafters:
            drafter.read(history, known)
        draft = self.draft if "draft" in names else None
        if draft:
            draft[0].begin(history)
            draft[1].begin()
        free, drafted = (self.chances[sampler.noise is not None, d] for d in (False, True))
        return Planner(
            Guesser(drafters, free, drafted, sampler, stop_tokens),
            self.costs,
            draft,
            prompt_seconds=prompt_seconds,
            seconds_a_prompt_row=prompt_seconds / max(len(history) - known, 16),
            cancelled=lambda: settings.cancelled,
        )

    def reset(self) -> None:
        """Forget all about past text. The cost of a pass is the device's, so it stays."""
        learners: list[Drafter | Chances | DraftModel | DraftBudget] = [*self.drafters.values()]
        learners += [*self.chances.values(), *(self.draft or ())]
        for learner in learners:
            learner.reset()
