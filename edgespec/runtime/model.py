"""A loaded model: what `edgespec.load` returns."""

import ctypes
import inspect
import logging
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import numpy as np

from edgespec.backends.contract import Logits
from edgespec.errors import EdgespecError, UsageError
from edgespec.options import check_integer
from edgespec.runtime.answer import Answer
from edgespec.runtime.early_exit import EarlyExitSetting, Schedule, describe_loss, parse_early_exit
from edgespec.runtime.parts import Parts
from edgespec.runtime.results import Chunk, Result
from edgespec.runtime.settings import Keywords, Settings
from edgespec.runtime.turns import Outcome, Reentered, Turns
from edgespec.text.codec import PromptTooLong, TextCodec
from edgespec.text.grammar import GrammarFactory

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_log = logging.getLogger("edgespec")
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Model:
    """Safe to call from several threads, which take turns. `docs/python.md` lists the keywords."""

    def __init__(self, parts: Parts, *, warns: bool = True) -> None:
        self._parts, self._warns = parts, warns
        self._warned_of: set[EarlyExitSetting] = set()
        self._turns = Turns()
        self._grammars: GrammarFactory | None = None
        self._closed = self._freed = self._forked = False
        self._interrupted = False  # in mid-step, so that the caches cannot be trusted
        _models.add(self)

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
        """The whole answer to a string, which is one user message, or to a list of messages."""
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
            tokens = parts.codec.encode_prompt(
                prompt,  # type: ignore[arg-type]
                raw=settings.raw,
                tools=settings.tools,
                context=self.context,
            )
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
        self._check_open()
        tokens, target = self._checked_tokens(token_ids), self._parts.target
        check_integer("prompt_length", prompt_length, 0, len(tokens))
        schedule = self._schedule(early_exit, prompt_length, warn=False)

        def run() -> Logits:
            target.rewind([], schedule)
            logits = np.empty((len(tokens), self._parts.facts.vocabulary), np.float32)
            for end in (prompt_length, len(tokens)):
                while (start := len(target.tokens)) < end:
                    part = tokens[start : min(start + target.backend.prompt_rows, end)]
                    logits[start : start + len(part)] = target.append(part, len(part))
                target.backend.end_prompt()
            return logits

        return self._turns.whole_turn(partial(self._work, run))

    def reset(self) -> None:
        """Forget the cached prompt, and all that the drafters learnt since loading."""
        self._check_open()
        self._turns.whole_turn(partial(self._work, self._forget))

    def close(self) -> None:
        """Free the memory. From a signal handler, the step that it interrupted does so."""
        if self._forked:
            return
        try:
            self._turns.whole_turn(self._free)
        except Reentered:
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chunks(
        self, answer: Answer, cancelled: Callable[[], bool]
    ) -> Generator[Chunk, None, None]:
        def step(unbroken: bool) -> Chunk:
            return self._work(partial(answer.step, unbroken and not self._interrupted))

        try:
            while True:
                self._check_open()
                chunk = self._turns.step(answer, step, cancelled) or answer.finish("cancelled")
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

    def _work(self, job: Callable[[], Outcome]) -> Outcome:
        try:
            self._check_open()
            if self._interrupted:
                self._forget()
            self._interrupted = True
            outcome = job()
            self._interrupted = False
        except MemoryError as error:
            raise EdgespecError("out of memory: try a shorter prompt, or kv=int4") from error
        finally:
            if self._closed:
                self._free()
        return outcome

    def _forget(self) -> None:
        self._parts.target.rewind([])
        self._parts.speculation.reset()

    def _free(self) -> None:
        self._closed = True
        if not self._freed:
            self._freed = True
            self._parts.close()

    def _check_open(self) -> None:
        if self._forked:
            raise UsageError("a model does not survive a fork: load it in the child process")
        if self._closed:
            raise UsageError("the model is closed")

    def _checked_tokens(self, token_ids: object) -> list[int]:
        if not isinstance(token_ids, Iterable) or isinstance(token_ids, str | bytes):
            raise UsageError("token ids must be a list of whole numbers")
        tokens, vocabulary = list(token_ids), self._parts.facts.vocabulary
        if not tokens:
            raise UsageError("the prompt is empty")
        if len(tokens) > self.context:
            raise PromptTooLong(len(tokens), self.context)
        for token in tokens:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
                raise UsageError(f"token ids run from 0 to {vocabulary - 1}; {token!r} is none")
        return [int(token) for token in tokens]


def _holds_messages(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt[:1])


def _abandon_models() -> None:
    """A child has none of the engines' threads, and freeing an engine would wait for them."""
    for model in _models:
        model._forked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(model))


def _show_keywords(method: Callable[..., object]) -> None:
    """So that `help` lists them, with their defaults."""
    signature = inspect.signature(method)
    keywords = inspect.signature(Settings).parameters.values()
    listed = [*signature.parameters.values()][:2] + [
        k.replace(kind=k.KEYWORD_ONLY) for k in keywords
    ]
    method.__signature__ = signature.replace(parameters=listed)  # type: ignore[attr-defined]


_show_keywords(Model.generate)
_show_keywords(Model.stream)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_models)
