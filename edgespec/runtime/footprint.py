"""The memory that a model takes on `native`: as a rule, and at the very most.

The allowances are measured on Linux. `docs/memory.md` says how.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.backends.native import sizes
from edgespec.bundle.layout import TRIMMED_HEAD
from edgespec.bundle.manifest import StoredModel
from edgespec.errors import EdgespecError
from edgespec.runtime.prompt_cache import MAX_CONVERSATIONS
from edgespec.runtime.prompt_folder import BLOCK_TOKENS
from edgespec.runtime.sequence import MAX_CHECKPOINTS
from edgespec.runtime.speculate.drafters.model_drafter import AMPLE_ROWS, MAX_ADDED_ROWS
from edgespec.text.description import LARGE_VOCABULARY

_MB = 10**6
_PYTHON = 85 * _MB  # with numpy, Jinja and the common tables
_GROWTH = 64 * _MB  # what the drafters learn, and the packages of the commands
_TOKENIZER, _AFTER_EXPORT = 530, 1000  # bytes for each token of the vocabulary
_TOKENIZING = 1500  # bytes for each token of a prompt
_TREE_ROWS, _LEAST_CONTEXT = 32, 512

_log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Footprint:
    models: Sequence[StoredModel]  # the target, and any draft
    head_row_bytes: int = 0  # of the draft
    besides: int = 0
    has_folder: bool = False
    has_exported: bool = False

    def usual(self, tokens: int) -> int:
        """For one prompt and its answer."""
        caches = (
            sizes.lasting_bytes(m, tokens) + 2 * sizes.passing_bytes(m, tokens) for m in self.models
        )
        return self._loaded(sizes.prompt_rows(self.models[0].architecture)) + sum(caches)

    def shared(self, context: int) -> int:
        """The most, conversations aside."""
        target, vocabulary = self.models[0], self._vocabulary
        # A grammar, and a message that spells a control token, each index the vocabulary anew.
        if vocabulary > LARGE_VOCABULARY:
            indexing = 600 * vocabulary
        else:
            indexing = 2900 * max(vocabulary - 24_000, vocabulary // 3)
        block = sizes.lasting_bytes(target, BLOCK_TOKENS) + sizes.passing_bytes(target, context)
        return (
            self._loaded(sizes.prompt_rows(target.architecture) + 8 * _TREE_ROWS)
            + _GROWTH
            + indexing
            + _TOKENIZING * context
            + 3 * block * self.has_folder
            + _AFTER_EXPORT * vocabulary * self.has_exported
        )

    def conversation(self, context: int) -> int:
        """The most for each, with its checkpoints and its logits."""
        total = 2 * 4 * _TREE_ROWS * self._vocabulary + 2 * MAX_ADDED_ROWS * self.head_row_bytes
        for model in self.models:
            passing = sizes.passing_bytes(model, context)
            total += sizes.lasting_bytes(model, context + 2 * _TREE_ROWS) + 3 * passing
            total += min(sizes.checkpoint_bytes(model), MAX_CHECKPOINTS * passing)
        return total

    def fit(self, limit: float, context: int | None) -> tuple[int, int]:
        """The context, which is the longest that fits unless it is given, and the conversations."""
        target = self.models[0]

        def needed(tokens: int) -> int:
            return self.shared(tokens) + self.conversation(tokens)

        whole = target.architecture.context
        longest = bisect_right(range(1, whole + 1), limit, key=needed)
        least = min(context or _LEAST_CONTEXT, whole)
        if longest < least:
            shorter = f"a context of {longest:,} would fit" if longest else "no context would fit"
            can_shrink = sizes.lasting_bytes(target, least) / 2 > needed(least) - limit
            is_wide = can_shrink and any(16 in bits for bits in target.kv_bits)
            raise EdgespecError(
                f"{target.source} needs a max_memory of {math.ceil(needed(least) / _MB):,} MB for "
                f"a context of {least:,} tokens. In {limit / _MB:,.0f} MB, {shorter}"
                + (". kv=int8 would halve the cache" if is_wide else "")
                + (". It needs less with no draft" if len(self.models) > 1 else "")
            )
        if not context and longest < whole:
            _log.info("max_memory leaves %s a context of %d tokens", target.source, longest)
        chosen = min(context or whole, longest)
        count = int(limit - self.shared(chosen)) // self.conversation(chosen)
        return chosen, min(count, MAX_CONVERSATIONS)

    @property
    def _vocabulary(self) -> int:
        return self.models[0].architecture.vocabulary

    def _loaded(self, rows: int) -> int:
        total = _PYTHON + self.besides
        for model in self.models:
            a, is_head = model.architecture, "fuse" in model.tensors
            total += sizes.weight_bytes(model) + sizes.scratch_bytes(a, rows)
            total += _TOKENIZER * a.vocabulary * (not is_head)
        trimmed = self.models[-1].tensors.get(TRIMMED_HEAD)
        return total + self.head_row_bytes * (trimmed.shape[0] if trimmed else AMPLE_ROWS)
