"""The native backend, with a provider that reads the prompts and hands over their cache."""

from collections.abc import Sequence

from edgespec.backends.contract import Logits, Segment
from edgespec.backends.native.backend import NativeBackend
from edgespec.backends.onnx.padded import PaddedBackend

_LEAST_TOKENS = 16  # fewer take the CPU about one read of the weights
_MOST_BEHIND = 1024  # tokens that the provider will read to catch up, such as the last answer


class Handover(NativeBackend):
    _prefiller: PaddedBackend

    def prefill_on(self, prefiller: PaddedBackend) -> None:
        self._prefiller, self.aligns_prompts = prefiller, True
        self.prompt_rows += -self.prompt_rows % prefiller.prompt_rows

    def run(self, batch: Sequence[Segment]) -> list[Logits]:
        handed = [self._from_provider(segment) for segment in batch]
        rest = [segment for segment, logits in zip(batch, handed, strict=True) if logits is None]
        own = iter(super().run(rest) if rest else ())
        return [next(own) if logits is None else logits for logits in handed]

    def close(self) -> None:
        self._prefiller.close()
        super().close()

    def _from_provider(self, s: Segment) -> Logits | None:
        if s.prefix is None or len(s.tokens) < _LEAST_TOKENS or s.outputs > 1:
            return None
        tokens, prefiller = [*s.prefix, *s.tokens], self._prefiller
        behind = len(s.prefix) - prefiller.shared_length(s.prefix)
        if behind > _MOST_BEHIND or len(tokens) > prefiller.context:
            return None
        if s.taps or s.steps is not None:
            return None
        logits = prefiller.prefill(tokens, s.outputs)
        self.adopt(s, prefiller.entries(len(s.prefix), len(tokens)))
        return logits
