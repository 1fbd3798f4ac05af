"""Opens a target, its draft, tables and tokenizer, ready to decode."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import TrimsHead
from edgespec.bundle.tables import Tables
from edgespec.errors import EdgespecError
from edgespec.integrity import OpenFile
from edgespec.options import check_integer
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.speculate.drafters.draft_model import DraftModel
from edgespec.runtime.speculate.drafters.shallow import shallow_draft
from edgespec.runtime.speculate.speculation import Speculation
from edgespec.sources import Bundled, Facts, Source
from edgespec.text.codec import TextCodec
from edgespec.text.contract import first_difference

_SMALL_MODEL_OVERHEAD = 1.25  # its attention and its many short stages weigh more
_UNCALIBRATED_HEAD_SHARE = 0.4


@dataclass(frozen=True)
class Parts:
    source: Source
    draft_source: Source | None
    hardware: Hardware
    codec: TextCodec
    target: CachedSequence
    speculation: Speculation
    files: Sequence[OpenFile] = ()  # that nothing else uses

    @property
    def facts(self) -> Facts:
        return self.source.facts

    @property
    def draft(self) -> DraftModel | None:
        return self.speculation.draft[0] if self.speculation.draft else None

    def close(self) -> None:
        self.target.backend.close()
        if self.draft:
            self.draft.backend.close()
        for file in self.files:
            file.close()


def open_parts(
    source: Source,
    hardware: Hardware,
    *,
    other_draft: Source | None = None,
    draft_hardware: Hardware | None = None,
    context: int | None = None,
    kv: str | None = None,
) -> Parts:
    """`other_draft` takes the place of the source's own draft."""
    if context is not None:
        check_integer("context", context, 1, source.facts.context)
    context = context or source.facts.context
    codec, tables, draft_source = source.codec, source.tables, other_draft or source.draft
    if other_draft:
        check_same_tokens(source, other_draft, "draft for")
    with contextlib.ExitStack() as on_failure:
        draft = None
        if draft_source:
            draft = _open_draft(source, draft_source, draft_hardware or hardware, context)
            on_failure.callback(draft.backend.close)
        backend = source.open(hardware, context, kv)
        on_failure.pop_all()
    speculation = Speculation(backend, tables, draft, shallow_draft(backend, source.depths))
    return Parts(source, draft_source, hardware, codec, CachedSequence(backend), speculation)


def ranked_tokens(tables: Tables | None, draft: Facts) -> list[int]:
    """The tokens that this draft has, the target's most used first."""
    if tables is None:
        return []
    ranked: list[int] = tables.ranking[tables.ranking < draft.vocabulary].tolist()
    return ranked


def check_same_tokens(target: Source, other: Source, relation: str) -> None:
    if isinstance(target, Bundled) and isinstance(other, Bundled):
        manifests = target.bundle.manifest, other.bundle.manifest
        if len({each.files[each.text.tokenizer].sha256 for each in manifests}) == 1:
            return
    if (token := first_difference(target.codec.tokenizer, other.codec.tokenizer)) is not None:
        raise EdgespecError(
            f"{other.facts.source} cannot {relation} {target.facts.source}: "
            f"their tokenizers differ at token {token}"
        )


def _open_draft(target: Source, source: Source, hardware: Hardware, context: int) -> DraftModel:
    facts, is_own = source.facts, source is target.draft
    ranked, rows = ranked_tokens(target.tables, facts), facts.trimmed_rows
    if rows > len(ranked):
        raise EdgespecError(f"{target.location} is damaged: its trimmed head has unranked rows")
    backend = source.open(hardware, min(context, facts.context))
    if not is_own and isinstance(backend, TrimsHead):
        rows = int(_UNCALIBRATED_HEAD_SHARE * len(ranked))
    share = max(
        facts.pass_bytes(rows) / target.facts.pass_bytes(),
        facts.body_weights / target.facts.body_weights,
    )
    return DraftModel(
        backend,
        vocabulary=facts.vocabulary,
        target_vocabulary=target.facts.vocabulary,
        head_tokens=ranked[:rows],
        relative_cost=_SMALL_MODEL_OVERHEAD * share,
        agreement=facts.agreement if is_own else None,
    )
