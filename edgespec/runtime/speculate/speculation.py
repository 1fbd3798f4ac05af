"""A model's drafters, and all that they and the planner have learnt from answer to answer."""

from collections.abc import Collection, Sequence

from edgespec.backends.contract import Backend
from edgespec.bundle.tables import Tables
from edgespec.errors import UsageError
from edgespec.runtime.sampling import Sampler
from edgespec.runtime.settings import Settings
from edgespec.runtime.speculate.acceptance import Chances, Guesser
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.costs import costs_of
from edgespec.runtime.speculate.drafters.contract import Draft, Drafter
from edgespec.runtime.speculate.drafters.draft_model import DraftModel
from edgespec.runtime.speculate.drafters.recycling import RecyclingDrafter
from edgespec.runtime.speculate.drafters.suffix import SuffixDrafter
from edgespec.runtime.speculate.planner import Planner


class Speculation:
    def __init__(
        self,
        target: Backend,
        tables: Tables | None,
        draft: DraftModel | None,
        shallow: Draft | None,
    ) -> None:
        self._target = target
        self.drafters: dict[str, Drafter] = {
            "suffix": SuffixDrafter(),
            "recycle": RecyclingDrafter(tables),
        }
        self.draft = (draft, DraftBudget(draft)) if draft else None
        self.shallow = (shallow, DraftBudget(shallow)) if shallow else None
        self.costs = costs_of(target)
        self.chances = {
            (sampled, drafted): Chances(sampled=sampled, drafted=drafted)
            for sampled in (False, True)
            for drafted in (False, True)
        }

    def check(self, settings: Settings) -> None:
        if "draft" in settings.named_drafters and not self.draft:
            raise UsageError("speculate names the draft, but there is none: export with --draft")
        if "self" in settings.named_drafters and not self.shallow:
            raise UsageError(
                "speculate=self needs a bundle that says which layers to skip, on the native or "
                "onnx backend: export the model again"
            )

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
        auto = settings.speculate == "auto"
        may_guess = self._target.batch_invariant and settings.early_exit is None
        if settings.speculate == "off" or (auto and not may_guess):
            return None
        names = {"draft", *self.drafters} if auto else settings.named_drafters
        drafters = [drafter for name, drafter in self.drafters.items() if name in names]
        for drafter in drafters:
            drafter.read(history, known)
        draft: tuple[Draft, DraftBudget] | None = self.draft if "draft" in names else None
        if self.shallow and not draft:  # a model of its own is far cheaper
            worth_trying = auto and self.shallow[1].promising
            draft = self.shallow if "self" in names or worth_trying else None
        if draft:
            draft[0].begin(history)
            draft[1].begin(hopeful=draft is self.shallow and not auto)
        free, drafted = (self.chances[sampler.noise is not None, d] for d in (False, True))
        return Planner(
            self._target,
            Guesser(drafters, free, drafted, sampler, stop_tokens),
            self.costs,
            draft,
            prompt_seconds=prompt_seconds,
            seconds_a_prompt_row=prompt_seconds / max(len(history) - known, 16),
            cancelled=lambda: settings.cancelled,
        )

    def reset(self) -> None:
        """Forget all about past text. The cost of a pass is the device's, so it stays."""
        learners: list[Drafter | Chances | Draft | DraftBudget] = [*self.drafters.values()]
        learners += [*self.chances.values(), *(self.draft or ()), *(self.shallow or ())]
        for learner in learners:
            learner.reset()
