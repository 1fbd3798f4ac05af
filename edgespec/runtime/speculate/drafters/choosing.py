"""Makes the right kind of drafter of a draft model."""

from edgespec.backends.contract import Backend
from edgespec.bundle.tables import Tables
from edgespec.runtime.speculate.common import common_tables
from edgespec.runtime.speculate.drafters.assistant import AssistantDrafter
from edgespec.runtime.speculate.drafters.draft_model import DraftModel
from edgespec.runtime.speculate.drafters.eagle import EagleDrafter
from edgespec.runtime.speculate.drafters.model_drafter import ModelDrafter
from edgespec.runtime.speculate.drafters.mtp import MtpDrafter
from edgespec.runtime.speculate.drafters.spelling_draft import SpellingDraft
from edgespec.sources import DraftHead, EagleHead, MtpHead, Source, first_different_token
from edgespec.text.spelling import Spelling


def model_drafter(
    backend: Backend, draft: Source, target_backend: Backend, target: Source, tables: Tables
) -> ModelDrafter:
    """`tables` are the target's."""
    ranking = tables.ranking.tolist()
    if isinstance(draft, EagleHead):
        return EagleDrafter(backend, draft, target_backend, target, ranking)
    if isinstance(draft, DraftHead):
        kind = MtpDrafter if isinstance(draft, MtpHead) else AssistantDrafter
        return kind(backend, draft, target_backend, target, ranking)
    if first_different_token(target, draft) is None:
        return DraftModel(backend, draft, target, ranking)
    spelling = Spelling(target.codec, draft.codec, draft.facts.source)
    own_ranking = (draft.tables or common_tables(draft)).ranking.tolist()
    return SpellingDraft(backend, draft, target, own_ranking, spelling, ranking)
