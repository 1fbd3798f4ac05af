"""Joins export to the runtime: any kind of source in, a model out."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import ParamSpec, cast

from edgespec.backends.choice import BACKENDS, Hardware
from edgespec.backends.contract import Backend
from edgespec.backends.fastest import CPU, accelerators, fastest, measured_speeds
from edgespec.backends.native.extension import chosen_kernels
from edgespec.bundle.kinds import Name, kind_of
from edgespec.bundle.layout import KV_MODES, with_cache
from edgespec.bundle.manifest import EarlyExit
from edgespec.device import MAX_THREADS
from edgespec.draft_heads import is_draft_head, own_head, read_draft_head
from edgespec.errors import UsageError
from edgespec.export.hf.lora import Adapter
from edgespec.export.recipe import EFFORTS
from edgespec.finding import Finder
from edgespec.gguf.source import GgufFile
from edgespec.integrity import file_digest
from edgespec.memory_limit import NEEDS_NATIVE, MemoryLimit
from edgespec.names import locate
from edgespec.names.drafts import is_auto, known_draft
from edgespec.options import (
    REQUIRED,
    a_function,
    a_path,
    between,
    check_integer,
    check_options,
    one_of,
    option,
    whole,
)
from edgespec.progress import Listener, Progress, in_steps, on_terminal, silent
from edgespec.runtime.model import Model
from edgespec.runtime.prompt_cache import MAX_CONVERSATIONS
from edgespec.runtime.prompt_folder import PromptFolder
from edgespec.runtime.speculate.costs import MAX_ROWS
from edgespec.sources import Bundled, Source

P = ParamSpec("P")
# The options that carry text from run to run, which a measurement must not.
REMEMBERING = ("keep_tables", "prompt_cache", "prompt_cache_size", "prompt_cache_memory")

_log = logging.getLogger("edgespec")


def _check_provider(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a name, such as 'cpu' or 'cuda'")


@dataclass(frozen=True)
class Loading:
    """Open a stored model. What the backend cannot run as it is, is exported into the cache."""

    source: Name = option(
        REQUIRED,
        "A bundle, a checkpoint folder, a GGUF file, optimum's export, "
        "owner/repo[@revision][:TAG] on the Hugging Face hub, or ollama:NAME.",
        metavar="MODEL",
    )
    draft: Name | None = option(
        None,
        "A small model, or auto to have one chosen. By default, the bundle's.",
        metavar="MODEL",
    )
    backend: str = option(
        "auto", "auto, which is the fastest here, or native, onnx or gguf.", one_of(BACKENDS)
    )
    provider: str | None = option(
        None, "An ONNX Runtime provider, such as cuda, or gpu for a GGUF file.", _check_provider
    )
    threads: int | None = option(None, "By default, one a performance core.", whole(1, MAX_THREADS))
    context: int | None = option(
        None, "The most tokens in prompt and answer. By default, the model's.", whole(1)
    )
    kv: str | None = option(
        None,
        "The KV cache: auto, f16, int8, int4 or zipcache. By default, the bundle's.",
        one_of(KV_MODES),
    )
    draft_provider: str | None = option(None, "By default, the target's provider.", _check_provider)
    effort: str | None = option(
        None,
        "Of a checkpoint's calibration: none, quick or best. By default, the best in the cache.",
        one_of(EFFORTS),
    )
    keep_tables: Name | None = option(
        None,
        "A file that keeps what the drafters learn from your text, for later runs.",
        a_path,
        metavar="FILE",
    )
    lora: Name | None = option(
        None, "A LoRA adapter that PEFT saved, to merge.", a_path, metavar="FOLDER"
    )
    prompt_cache: Name | None = option(
        None, "A folder that keeps prompts' caches for later runs.", a_path, metavar="FOLDER"
    )
    prompt_cache_size: int = option(
        4096, "The most megabytes in that folder.", whole(1), metavar="MB"
    )
    prompt_cache_memory: int | None = option(
        None,
        "Megabytes of KV cache, past which old conversations go. By default, an eighth of the "
        "memory, up to 2,048.",
        whole(0),
        metavar="MB",
    )
    max_memory: float | None = option(
        None,
        "The most bytes that Python and the model may take, such as 2e9. By default, the context "
        "is then the longest that fits.",
        between(1, 2**63),
        metavar="BYTES",
    )
    step_rows: int | None = option(
        None,
        "On onnx, pad each step to this many tokens, so that speculation changes none. By default, "
        "the fastest number, or 1 on the cpu provider.",
        whole(1, MAX_ROWS),
        metavar="N",
    )
    prefill_provider: str | None = option(
        None,
        "A provider that reads the prompts, for the native backend to decode.",
        _check_provider,
    )
    progress: Listener | None = option(
        None,
        "Called with a stage's name, the steps done, and the steps in all.",
        a_function,
        absent=True,
    )

    def __post_init__(self) -> None:
        check_options(self)

    def open(self, progress: Progress = silent) -> Model:
        told = silent if self.progress is None else in_steps(self.progress)
        progress = progress if self.progress is None else told
        hardware = Hardware(self.backend, self.provider, self.threads, told, self.step_rows)
        adapter = Adapter(self.lora) if self.lora else None
        limit = MemoryLimit(self.max_memory) if self.max_memory else None
        if limit and (
            hardware.choose("checkpoint").backend != "native"
            or self.draft_provider not in (None, "cpu")
            or self.prefill_provider
        ):
            raise UsageError(NEEDS_NATIVE)
        name = locate(self.source, progress)
        may_move = self._leaves_the_choice and bool(accelerators(kind_of(name)))
        before_export = limit.before_export if limit else None
        graphs = may_move or self.prefill_provider
        finder = Finder(hardware, progress, self.effort, adapter, before_export, bool(graphs))
        target, draft = self._sources(name, finder)
        if may_move and _can_move(target) and _can_move(draft or target):
            hardware = self._fastest(target, hardware, told)
        context, sequences = self.context, MAX_CONVERSATIONS
        if limit:
            check_integer("context", context or 1, 1, target.facts.context)
            context, sequences = limit.fit(target, draft, context, self.kv, bool(self.prompt_cache))
        memory = self.prompt_cache_memory
        bundles = [each.bundle for each in (target, draft) if isinstance(each, Bundled)]
        model = Model(
            target,
            hardware,
            draft=draft,
            draft_hardware=self._draft_hardware(hardware, not draft or draft.kind == target.kind),
            context=context,
            kv=self.kv,
            prefill_provider=self.prefill_provider,
            files=[file for bundle in bundles for file in bundle.held.values()],
            search=partial(_search, name, target, (self.kv, adapter and adapter.digest)),
            keep_tables=self.keep_tables,
            cache_budget=None if memory is None else memory << 20,
            folder=self._folder(target, hardware, adapter),
            max_sequences=sequences,
        )
        if self.draft is not None and not model.target.batch_invariant:
            _log.warning(
                "on %s the draft is used only with speculate=draft, as it can change tokens there",
                model.backend,
            )
        return model

    @property
    def _leaves_the_choice(self) -> bool:
        """Each of these options is for some backends only."""
        bound = self.provider, self.draft_provider, self.prefill_provider, self.kv, self.lora
        return self.backend == "auto" and not any([*bound, self.prompt_cache, self.max_memory])

    def _fastest(self, target: Source, usual: Hardware, progress: Progress) -> Hardware:
        check_integer("context", self.context or 1, 1, target.facts.context)
        winner = fastest(measured_speeds(target, usual.threads, self.context))
        if winner == CPU:
            return usual
        return Hardware("auto", winner, self.threads, progress, self.step_rows)

    def _folder(
        self, target: Source, hardware: Hardware, adapter: Adapter | None
    ) -> PromptFolder | None:
        if self.prompt_cache is None:
            return None
        if hardware.choose_for(target).backend != "native" or not target.tensors:
            raise UsageError("prompt_cache needs the native backend")
        from edgespec import _native

        model = target.tensors.description
        if (model := with_cache(model, self.kv) if self.kv else model).zipcache:
            raise UsageError("zipcache reuses no prompt, so it cannot go with prompt_cache")
        if isinstance(target, Bundled):
            weights = [target.bundle.manifest.files[model.weights].sha256]
        else:
            weights = list(map(file_digest, cast(GgufFile, target).header.parts))
        engine = file_digest(Path(_native.__file__)), chosen_kernels(), self.prefill_provider
        identity = repr((weights, adapter and adapter.digest, model, engine))
        return PromptFolder(self.prompt_cache, identity, self.prompt_cache_size << 20)

    def _sources(self, name: Name, finder: Finder) -> tuple[Source, Source | None]:
        alone, draft = cache(partial(finder.source, name)), self.draft
        hardware, progress = finder.hardware, finder.progress
        is_wanted = is_auto(draft)
        if draft is None or is_wanted:
            if alone().draft:
                return alone(), None
            if self._runs_heads(hardware, alone()) and (head := own_head(name, alone())):
                return alone(), head
            facts = alone().facts
            draft = known_draft(facts.source, facts.body_weights) if is_wanted else None
        if draft is None:
            return alone(), None
        is_checkpoint = kind_of(draft := locate(draft, progress)) == "checkpoint"
        if is_draft_head(draft):
            if hardware.choose("checkpoint").backend != "native" or not self._runs_heads(
                hardware, alone()
            ):
                raise UsageError(
                    f"{draft} is a draft head, so it and its target need the native backend"
                )
            return alone(), read_draft_head(draft, alone())
        together = is_checkpoint and kind_of(name) == "checkpoint"
        if together and (pair := finder.exported([name, draft], self.effort)):
            return pair, None
        own = hardware if is_checkpoint else Hardware()
        finder = replace(finder, hardware=own, effort=self.effort or "none", adapter=None)
        return alone(), finder.source(draft)

    def _runs_heads(self, hardware: Hardware, target: Source) -> bool:
        is_native = hardware.choose_for(target).backend == "native"
        return is_native and self.draft_provider in (None, "cpu") and bool(target.tensors)

    def _draft_hardware(self, targets: Hardware, same_kind: bool) -> Hardware:
        """Beside a target on ONNX Runtime's CPU provider, "cpu" means that too."""
        if same_kind and self.draft_provider in (None, self.provider or "cpu"):
            return targets
        return Hardware("auto", self.draft_provider, self.threads, step_rows=self.step_rows)


def _can_move(source: Source) -> bool:
    """To a GPU or NPU."""
    if isinstance(source, Bundled):
        return all(each.model.graphs for each in (source, source.draft) if each)
    return isinstance(source, GgufFile)


def _opening(options: Callable[P, Loading]) -> Callable[P, Model]:
    def load(*arguments: P.args, **keywords: P.kwargs) -> Model:
        with on_terminal() as progress:
            return options(*arguments, **keywords).open(progress)

    load.__doc__, load.__qualname__ = options.__doc__, "load"
    load.__signature__ = inspect.signature(options).replace(return_annotation=Model)  # type: ignore[attr-defined]
    return load


load = _opening(Loading)


def _search(name: Name, source: Source, settings: object, backend: Backend) -> EarlyExit:
    from edgespec.export.early_exit.on_demand import found_early_exit

    return found_early_exit([name], source, settings, backend)
