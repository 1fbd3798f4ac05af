"""A loaded model: what `edgespec.load` returns."""

import contextlib
import logging
import numbers
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np

from edgespec.errors import EdgespecError, UsageError
from edgespec.runtime.answer import Answer
from edgespec.runtime.arguments import check_integer
from edgespec.runtime.backends.contract import Logits
from edgespec.runtime.depth import Schedule, describe_loss
from edgespec.runtime.early_exit import EarlyExitSetting, parse_early_exit
from edgespec.runtime.grammar import GrammarFactory
from edgespec.runtime.parts import Parts
from edgespec.runtime.results import Chunk, Result
from edgespec.runtime.settings import Keywords, Settings
from edgespec.runtime.text.codec import TextCodec
from edgespec.runtime.turns import Turns

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_log = logging.getLogger("edgespec")


class Model:
    """Safe to call from several threads, which take turns. `docs/python.md` lists the keywords."""

    def __init__(self, parts: Parts, *, warns: bool = True) -> None:
        self._parts, self._warns = parts, warns
        self._warned_of: set[EarlyExitSetting] = set()
        self._turns = Turns()
        self._grammars: GrammarFactory | None = None
        self._closed = False

    @property
    def name(self) -> str:
        return self._parts.facts.source

    @property
    def backend(self) -> str:
        return self._parts.target.backend.name

    @property
    def context(self) -> int:
        return self._parts.target.backend.context

    @property
    def codec(self) -> TextCodec:
        return self._parts.codec

    def generate(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Result:
        """The whole answer."""
        return next(chunk.result for chunk in self.stream(prompt, **keywords) if chunk.result)

    def stream(self, prompt: Prompt, **keywords: Unpack[Keywords]) -> Generator[Chunk, None, None]:
        """The answer, a chunk for each pass of the target. Bad arguments raise at once."""
        self._check_open()
        if unknown := sorted(keywords.keys() - Keywords.__annotations__.keys()):
            raise UsageError(f"unknown setting {unknown[0]!r}")
        parts, settings = self._parts, Settings(**keywords)
        parts.speculation.check(settings)
        if settings.raw and not isinstance(prompt, str) and not _holds_messages(prompt):
            tokens = self._checked_tokens(prompt)
        else:
            tokens = parts.codec.encode_prompt(prompt, raw=settings.raw, tools=settings.tools)  # type: ignore[arg-type]
            tokens = self._checked_tokens(tokens)
        grammar = None
        if settings.json_schema is not None:
            self._grammars = self._grammars or parts.source.grammar_factory()
            grammar = self._grammars.json_schema(settings.json_schema)
        schedule = self._schedule(settings.early_exit, len(tokens), warn=self._warns)
        answer = Answer(
            parts.target, parts.speculation, parts.codec, tokens, settings, grammar, schedule
        )
        return self._chunks(answer, lambda: settings.cancelled)

    def logits(
        self,
        token_ids: Iterable[int],
        early_exit: str | EarlyExitSetting | None = None,
        prompt_length: int = 0,
    ) -> Logits:
        """[tokens, vocabulary], through the same cache and kernels as decoding.

        The first `prompt_length` tokens are run as a prompt: at full depth, and for ZipCache.
        """
        tokens, target = self._checked_tokens(token_ids), self._parts.target
        check_integer("prompt_length", prompt_length, 0, len(tokens))
        schedule = self._schedule(early_exit, prompt_length, warn=False)
        with self._turns.whole_turn(), self._working():
            target.rewind([], schedule)
            logits = np.empty((len(tokens), self._parts.facts.vocabulary), np.float32)
            for end in (prompt_length, len(tokens)):
                while (start := len(target.tokens)) < end:
                    part = tokens[start : min(start + target.backend.prompt_rows, end)]
                    logits[start : start + len(part)] = target.append(part, len(part))
                target.backend.end_prompt()
            return logits

    def reset(self) -> None:
        """Forget the cached prompt, and all that the drafters learnt since loading."""
        with self._turns.whole_turn(), self._working():
            self._parts.target.rewind([])
            self._parts.speculation.reset()

    def close(self) -> None:
        with self._turns.whole_turn():
            if not self._closed:
                self._closed = True
                self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chunks(
        self, answer: Answer, cancelled: Callable[[], bool]
    ) -> Generator[Chunk, None, None]:
        try:
            while True:
                with self._turns.step(answer, cancelled) as unbroken, self._working():
                    chunk = (
                        answer.finish("cancelled") if unbroken is None else answer.step(unbroken)
                    )
                if chunk.result:
                    break
                yield chunk
        finally:
            self._turns.finish(answer)
        yield chunk

    def _schedule(self, early_exit: object, prompt_length: int, *, warn: bool) -> Schedule | None:
        if (setting := parse_early_exit(early_exit)) is None:
            return None
        if (depths := self._parts.source.depths) is None:
            raise EdgespecError(
                f"{self.name} cannot skip layers as it is stored: make it a bundle with "
                "edgespec export, and run that on the native or onnx backend"
            )
        schedule = depths.schedule(setting, prompt_length)
        if schedule and warn and setting not in self._warned_of:
            self._warned_of.add(setting)
            _log.warning("%s", describe_loss(depths, setting, schedule))
        return schedule

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except MemoryError as error:
            raise EdgespecError("out of memory: try a shorter prompt, or kv=int4") from error

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the model is closed")

    def _checked_tokens(self, token_ids: object) -> list[int]:
        if not isinstance(token_ids, Iterable) or isinstance(token_ids, str | bytes):
            raise UsageError("token ids must be a list of whole numbers")
        tokens, vocabulary = list(token_ids), self._parts.facts.vocabulary
        if not tokens:
            raise UsageError("the prompt is empty")
        if len(tokens) > self.context:
            raise UsageError(
                f"the prompt has {len(tokens)} tokens, but the context holds {self.context}"
            )
        for token in tokens:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
                raise UsageError(f"token ids run from 0 to {vocabulary - 1}; {token!r} is none")
        return [int(token) for token in tokens]


def _holds_messages(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt)
