"""Opens a bundle's target, draft, tables and tokenizer, ready to decode."""

from dataclasses import dataclass

from edgespec.bundle.manifest import Bundle, StoredModel
from edgespec.bundle.tables import Tables, read_tables
from edgespec.bundle.traffic import pass_bytes, weight_count
from edgespec.errors import EdgespecError
from edgespec.runtime.backends.contract import TrimsHead
from edgespec.runtime.backends.opening import Hardware
from edgespec.runtime.drafters.draft_model import DraftModel
from edgespec.runtime.grammar import GrammarFactory
from edgespec.runtime.sequence import CachedSequence
from edgespec.runtime.settings import check_integer
from edgespec.runtime.speculation import Speculation
from edgespec.runtime.text.codec import TextCodec

_SMALL_MODEL_OVERHEAD = 1.25  # its attention and its many short stages weigh more
_UNCALIBRATED_HEAD_SHARE = 0.4


@dataclass(frozen=True)
class Parts:
    bundle: Bundle
    hardware: Hardware
    codec: TextCodec
    tables: Tables | None
    target: CachedSequence
    draft_model: StoredModel | None
    speculation: Speculation

    @property
    def vocabulary(self) -> int:
        return self.bundle.manifest.target.architecture.vocabulary

    @property
    def draft(self) -> DraftModel | None:
        return self.speculation.draft[0] if self.speculation.draft else None

    def grammar_factory(self) -> GrammarFactory:
        tokenizer = self.bundle.folder / self.bundle.manifest.text.tokenizer
        return GrammarFactory(tokenizer, self.vocabulary, self.codec.stop_tokens)

    def close(self) -> None:
        self.target.backend.close()
        if self.draft:
            self.draft.sequence.backend.close()


def open_parts(
    bundle: Bundle,
    hardware: Hardware,
    *,
    other_draft: Bundle | None = None,
    context: int | None = None,
    kv: str | None = None,
) -> Parts:
    """The target of `other_draft` takes the place of the bundle's own draft."""
    target = bundle.manifest.target
    if context is not None:
        check_integer("context", context, 1, target.architecture.context)
    context = context or target.architecture.context
    codec, tables = TextCodec.from_bundle(bundle), read_tables(bundle)
    if other_draft:
        _check_same_tokens(bundle, codec, other_draft)
    stored = other_draft.manifest.target if other_draft else bundle.manifest.draft
    draft = None
    if stored:
        draft = _open_draft(bundle, other_draft or bundle, stored, hardware, context, tables)
    sequence = CachedSequence(hardware.open(bundle, target, context, kv))
    return Parts(bundle, hardware, codec, tables, sequence, stored, Speculation(tables, draft))


def ranked_tokens(tables: Tables | None, draft: StoredModel) -> list[int]:
    """The tokens that this draft has, the target's most used first."""
    if tables is None:
        return []
    ranked: list[int] = tables.ranking[tables.ranking < draft.architecture.vocabulary].tolist()
    return ranked


def _open_draft(
    bundle: Bundle,
    home: Bundle,
    stored: StoredModel,
    hardware: Hardware,
    context: int,
    tables: Tables | None,
) -> DraftModel:
    target, learnt = bundle.manifest.target, bundle.manifest.speculation
    backend = hardware.open(home, stored, min(context, stored.architecture.context))
    ranked, rows = ranked_tokens(tables, stored), 0
    if "trimmed_head" in stored.tensors:
        rows = stored.tensors["trimmed_head"].shape[0]
        if rows > len(ranked):
            raise EdgespecError(f"{bundle.folder} is damaged: its trimmed head has unranked rows")
    elif home is not bundle and isinstance(backend, TrimsHead):
        rows = int(_UNCALIBRATED_HEAD_SHARE * len(ranked))
    share = max(
        pass_bytes(stored, rows) / pass_bytes(target), weight_count(stored) / weight_count(target)
    )
    return DraftModel(
        backend,
        vocabulary=stored.architecture.vocabulary,
        target_vocabulary=target.architecture.vocabulary,
        head_tokens=ranked[:rows],
        relative_cost=_SMALL_MODEL_OVERHEAD * share,
        agreement=learnt.draft_agreement if learnt and home is bundle else None,
    )


def _check_same_tokens(bundle: Bundle, codec: TextCodec, draft: Bundle) -> None:
    if len({b.manifest.files[b.manifest.text.tokenizer].sha256 for b in (bundle, draft)}) == 1:
        return
    ours, theirs = codec.tokenizer, TextCodec.from_bundle(draft).tokenizer
    for token in range(min(ours.size, theirs.size)):
        if ours.token_bytes(token) != theirs.token_bytes(token):
            raise EdgespecError(
                f"{draft.manifest.target.source} cannot draft for {bundle.manifest.target.source}: "
                f"their tokenizers differ at token {token}"
            )
