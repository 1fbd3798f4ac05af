"""A loaded model: what `edgespec.load` returns."""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import math
import os
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from dataclasses import replace
from typing import Any, Self

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Backend, Logits
from edgespec.bundle.manifest import EarlyExit
from edgespec.errors import EdgespecError, UsageError
from edgespec.integrity import OpenFile
from edgespec.options import check_integer, taking
from edgespec.progress import Listener
from edgespec.runtime.answer import Answer, Caller
from edgespec.runtime.background import Background
from edgespec.runtime.early_exit import (
    Depths,
    EarlyExitSetting,
    Schedule,
    SkipDecode,
    describe_loss,
    parse_early_exit,
)
from edgespec.runtime.prompt_cache import MAX_CONVERSATIONS
from edgespec.runtime.prompt_folder import PromptFolder
from edgespec.runtime.request import Requests
from edgespec.runtime.results import Chunk, Result
from edgespec.runtime.scheduler import Scheduler
from edgespec.runtime.scoring import score
from edgespec.runtime.settings import Settings
from edgespec.runtime.speculate.common import drafting_tables
from edgespec.runtime.speculate.drafters.choosing import model_drafter
from edgespec.runtime.speculate.kept_tables import KeptTables
from edgespec.runtime.speculate.speculation import Speculation
from edgespec.sources import Bundled, DraftHead, Source

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_log = logging.getLogger("edgespec")
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Model:
    """Made by `edgespec.load`. Threads may share it. `docs/api.md` lists its public members."""

    def __init__(
        self,
        source: Source,
        hardware: Hardware,
        *,
        draft: Source | None = None,
        draft_hardware: Hardware | None = None,
        context: int | None = None,
        kv: str | None = None,
        prefill_provider: str | None = None,
        files: Iterable[OpenFile] = (),
        search: Callable[[Backend], EarlyExit] | None = None,
        keep_tables: str | os.PathLike[str] | None = None,
        cache_budget: int | None = None,
        folder: PromptFolder | None = None,
        max_sequences: int = MAX_CONVERSATIONS,
    ) -> None:
        """`draft` takes the place of the source's own. `files` are closed with the model.

        `search` finds the layers to skip, on `native`, where the source does not say.
        """
        self.source, self.draft_source, self.hardware = source, draft or source.draft, hardware
        self.codec, self.depths = source.codec, None
        stored = source.tensors.description if source.tensors else None
        self._no_early_exit = stored.architecture.why_no_early_exit() if stored else None
        is_native = hardware.choose_for(source).backend == "native"
        if stored and not self._no_early_exit:
            if isinstance(source, Bundled) and source.is_target:
                self.depths = Depths(stored, source.bundle.manifest.early_exit)
            elif is_native:
                self.depths = Depths(stored, None)
        self._search = search if is_native else None
        if context is not None:
            check_integer("context", context, 1, source.facts.context)
        with contextlib.ExitStack() as closing:
            for file in files:
                closing.callback(file.close)
            kept = None if keep_tables is None else KeptTables(keep_tables, source)
            drafter, tables = None, drafting_tables(source)
            self.target = hardware.open(source, context, kv, prefill_provider)
            closing.callback(self.target.close)
            if self.draft_source:
                backend = self._open_draft(self.draft_source, draft_hardware or hardware, context)
                closing.callback(backend.close)
                drafter = model_drafter(backend, self.draft_source, self.target, source, tables)
            self.speculation = Speculation(self.target, tables, drafter, self.depths, kept=kept)
            controls, free = self.codec.control_tokens, closing.pop_all().close
            self.scheduler = Scheduler(
                self.target, self.speculation, controls, free, cache_budget, folder, max_sequences
            )
        self.warned_of: set[EarlyExitSetting | float] = set()  # or a share for near-ties
        self.requests, self._background = Requests(source), Background(self.scheduler)
        self._forked = False
        # Also for a model that is never closed.
        self._save = kept and weakref.finalize(self, kept.save, *self.speculation.tables)
        _models.add(self)

    @property
    def name(self) -> str:
        """The Hugging Face id, or the name of the file or folder, that it was made from."""
        return self.source.facts.source

    @property
    def backend(self) -> str:
        """`native`, `onnx` or `gguf`."""
        return self.target.name

    @property
    def context(self) -> int:
        """The most tokens in prompt and answer."""
        return self.target.context

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer."""
        return self.codec.stop_tokens

    @taking(Settings)
    def tokenize(self, prompt: Prompt, settings: Settings) -> list[int]:
        """The ids that `generate` would run, however many."""
        return self.requests.encode(prompt, settings, None)

    def detokenize(self, ids: Iterable[int]) -> str:
        """Their text, without control tokens."""
        tokens = list(ids) if isinstance(ids, Iterator) else ids
        if isinstance(tokens, Sized) and not len(tokens):
            return ""
        return self.codec.tokenizer.decode(self.requests.checked_tokens(tokens, None))

    @taking(Settings)
    def generate(self, prompt: Prompt, settings: Settings) -> Result:
        """The whole answer to a string, which is one user message, or to a list of messages."""
        return self._complete([prompt], settings)[0]

    @taking(Settings)
    def generate_many(self, prompts: Iterable[Prompt], settings: Settings) -> list[Result]:
        """The answer to each prompt, in order. On `native` they share passes."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes | Mapping):
            raise UsageError("prompts must be a list of prompts")
        return self._complete(prompts, replace(settings, progress=None), settings.progress)

    @taking(Settings)
    def stream(self, prompt: Prompt, settings: Settings) -> Generator[Chunk, None, None]:
        """The answer, a chunk for each pass of the target. Bad arguments raise at once."""
        return self._chunks(*self._answers(Caller(lead=2), [prompt], settings))

    @taking(Settings)
    async def agenerate(self, prompt: Prompt, settings: Settings) -> Result:
        """`generate`, for asyncio. Calls that are awaited together share passes."""
        [result] = [chunk.result async for chunk in self._achunks(prompt, settings) if chunk.result]
        return result

    @taking(Settings)
    def astream(self, prompt: Prompt, settings: Settings) -> AsyncGenerator[Chunk, None]:
        """`stream`, for asyncio. Closing it, or cancelling its task, ends the answer."""
        return self._achunks(prompt, settings)

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        raw: bool = False,
        thinking: bool | None = None,
    ) -> list[float]:
        """The log-probability that the answer begins with each. The prompt is read once."""
        self._check_open()
        tokens = self.requests.encode(prompt, Settings(raw=raw, thinking=thinking), self.context)
        each = self.requests.continuations(continuations, raw, self.context - len(tokens))

        def run() -> list[float]:
            with self.scheduler.lending(tokens) as sequence:
                return score(sequence, tokens, each)

        return self.scheduler.between_answers(run) if any(each) else [0.0] * len(each)

    def logits(
        self,
        token_ids: Iterable[int],
        early_exit: str | EarlyExitSetting | None = None,
        prompt_length: int = 0,
    ) -> Logits:
        """float32 `[tokens, vocabulary]`, through the same cache and kernels as decoding.

        The first `prompt_length` tokens run as a prompt, which matters to early exit and ZipCache.
        """
        self._check_open()
        tokens = self.requests.checked_tokens(token_ids, self.context)
        check_integer("prompt_length", prompt_length, 0, len(tokens))
        schedule = self._schedule(early_exit, prompt_length, warn=False)

        def run() -> Logits:
            logits = np.empty((len(tokens), self.source.facts.vocabulary), np.float32)
            with self.scheduler.lending([]) as sequence:
                sequence.rewind([], schedule)
                for end in (prompt_length, len(tokens)):
                    while (start := len(sequence.tokens)) < end:
                        part = tokens[start : min(start + self.target.prompt_rows, end)]
                        logits[start : start + len(part)] = sequence.append(part, len(part))
                    sequence.end_prompt()
                sequence.prompt_length = 0  # it is no conversation, so the next prompt may take it
            return logits

        return self.scheduler.between_answers(run)

    def reset(self) -> None:
        """Forget the prompts cached in memory, and all that the drafters learnt since loading."""
        self._check_open()
        self.scheduler.between_answers(self.scheduler.forget, self.scheduler.places)

    def close(self) -> None:
        """Free the memory. A `Model` is also a context manager."""
        if not self._forked:
            if self._save:
                self._save()
            self.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def find_layers_to_skip(self) -> None:
        def find() -> None:
            if self._search and self.depths and not self.depths.found:
                self.depths.found = self._search(self.target)
                self.speculation.offer_self(self.depths)

        if self._search and self.depths and not self.depths.found:
            self.scheduler.between_answers(find)

    def _open_draft(self, draft: Source, hardware: Hardware, context: int | None) -> Backend:
        if isinstance(draft, DraftHead):
            return self.hardware.open_native(draft.tensors, self.context, self.target)
        return hardware.open(draft, context or self.source.facts.context)

    def _answers(
        self, caller: Caller, prompts: Iterable[Prompt], settings: Settings
    ) -> list[Answer]:
        self._check_open()
        if "self" in settings.named_drafters:
            self._check_can_skip()
            self.find_layers_to_skip()
        self.speculation.check(settings)
        requests = self.requests.make(prompts, settings, self.context)
        if (share := settings.near_ties) and share < 1 and share not in self.warned_of:
            self.warned_of.add(share)
            _log.warning(
                "near-ties are lossy: a token that is %g times as likely may replace the model's "
                "choice. The answer's stats count those that did",
                share,
            )
        schedules = [
            self._schedule(settings.early_exit, len(r.prompt), warn=True) for r in requests
        ]
        return [
            Answer(caller, request, self.codec, self.speculation, schedule)
            for request, schedule in zip(requests, schedules, strict=True)
        ]

    async def _achunks(self, prompt: Prompt, settings: Settings) -> AsyncGenerator[Chunk, None]:
        caller = Caller(lead=math.inf, is_attended=True)
        [answer] = await asyncio.to_thread(self._answers, caller, [prompt], settings)
        async with contextlib.aclosing(self._background.chunks(answer)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _complete(
        self, prompts: Iterable[Prompt], settings: Settings, counter: Listener | None = None
    ) -> list[Result]:
        answers = self._answers(caller := Caller(lead=math.inf), prompts, settings)
        unbegun, running = iter(answers), list[Answer]()
        done = 0
        try:
            while True:
                before, running = len(running), [each for each in running if not each.result]
                if counter is not None and (ended := before - len(running)):
                    counter("Answering", done := done + ended, len(answers))
                running += itertools.islice(unbegun, self.scheduler.places - len(running))
                if not running:
                    return [answer.result for answer in answers if answer.result]
                self._advance(caller, running)
        finally:
            caller.has_left = True

    def _chunks(self, answer: Answer) -> Generator[Chunk, None, None]:
        try:
            while not (answer.result and answer.read == len(answer.chunks)):
                if answer.read == len(answer.chunks):
                    self._advance(answer.caller, [answer])
                else:
                    answer.read += 1
                    yield answer.chunks[answer.read - 1]
        finally:
            answer.caller.has_left = True

    def _advance(self, caller: Caller, answers: Sequence[Answer]) -> None:
        for error in filter(None, (answer.error for answer in answers)):
            raise error
        self._check_open()
        self.scheduler.advance(caller, answers)
        for answer in answers:
            answer.tell_progress()

    def _schedule(self, early_exit: object, prompt_length: int, *, warn: bool) -> Schedule | None:
        if (setting := parse_early_exit(early_exit)) is None:
            return None
        self._check_can_skip()
        if self.depths is None:
            raise EdgespecError(
                f"{self.name} cannot skip layers as it is stored: make it a bundle with "
                "edgespec export, and run that on the native or onnx backend"
            )
        if isinstance(setting, SkipDecode):
            self.find_layers_to_skip()
        schedule = self.depths.schedule(setting, prompt_length)
        if schedule and warn and setting not in self.warned_of:
            self.warned_of.add(setting)
            _log.warning("%s", describe_loss(self.depths, setting, schedule))
        return schedule

    def _check_can_skip(self) -> None:
        if self._no_early_exit:
            raise UsageError(f"{self.name} cannot skip layers, since {self._no_early_exit}")

    def _check_open(self) -> None:
        if self._forked:
            raise UsageError("a model does not survive a fork: load it in the child process")
        self.scheduler.check_open()


def _abandon_models() -> None:
    """A child has none of the engines' threads, and freeing an engine would wait for them."""
    for model in _models:
        model._forked = True
        if model._save:
            model._save.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(model))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_models)
