"""Runs the reference on the cases that the store lacks."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Cache, Logits
from edgespec.bundle.manifest import Bundle
from edgespec.progress import Progress
from edgespec.report.quality.cases import Case
from edgespec.report.quality.divergence import answer_logits, catch_up, check_finite, prompt_logits
from edgespec.report.quality.store import Record, Reply, Store, write_logits, write_record
from edgespec.report.quality.tasks import greedy_reply
from edgespec.runtime.model import Model
from edgespec.sources import Bundled

_STAGE = "Running the reference"


def reference_records(
    cases: Sequence[Case],
    store: Store,
    reference: Bundle,
    evaluated: Model,
    hardware: Hardware,
    progress: Progress,
) -> list[Record]:
    """The reference is loaded only if a case is missing."""
    records = {i: record for i, case in enumerate(cases) if (record := store.find(case))}
    if missing := [i for i in range(len(cases)) if i not in records]:
        store.check_room([cases[i] for i in missing])
        progress(_STAGE, 0)
        context = max(len(case.prompt) + case.max_tokens for case in cases)
        draft, source = None, Bundled(reference)
        if hardware.choose("bundle").backend == "native":
            draft = _borrowed_draft(evaluated)
        with Model(
            source, hardware, draft=draft, context=context, kv="f16", cache_budget=0
        ) as model:
            reader = model.scheduler.idle_sequence()  # answers use it too, and hand it back
            for done, i in enumerate(missing, 1):
                case, reply = cases[i], Reply([], "", False)
                with store.writing(case) as file:
                    _write(file, prompt_logits(reader, case))
                    if case.max_tokens:
                        reply = greedy_reply(model, case)  # finds the prompt in the cache
                        catch_up(reader, case.prompt)
                    _write(file, answer_logits(reader, reply.tokens))
                    records[i] = Record(reply, kv_bytes_per_token(reader.cache))
                    write_record(file, records[i])
                progress(_STAGE, done / len(missing))
    return [records[i] for i in range(len(cases))]


def kv_bytes_per_token(cache: Cache) -> float:
    return cache.kv_bytes / max(cache.length, 1)


def _write(file: BinaryIO, passes: Iterable[Logits]) -> None:
    for logits in passes:
        check_finite(logits, "the reference")
        write_logits(file, logits)


def _borrowed_draft(model: Model) -> Bundled | None:
    """The evaluated bundle's draft, with its whole head. It speeds answers and changes none."""
    draft = model.draft_source
    return draft.untrimmed() if isinstance(draft, Bundled) else None
