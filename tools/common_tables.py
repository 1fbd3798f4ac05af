"""Writes the drafting tables that uncalibrated models share.

Each model answers the built-in calibration prompts. WORK keeps the answers, so the job resumes.
Usage: python tools/common_tables.py WORK MODEL...
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.export.calibrate.answers import Sample, encode_prompts, write_answers
from edgespec.export.calibrate.calibration import Calibration, restore, save_samples
from edgespec.export.draft.successors import successor_tables
from edgespec.finding import find_source
from edgespec.prompts import builtin_prompts
from edgespec.runtime.speculate import common

FAINTEST_LOGPROB = -5  # drafters ignore what is below it
MOST_PIECES = 12000  # each is looked up at load


def answers(source, path: Path) -> list[Sample]:
    codec, prompts = source.codec, builtin_prompts("calibration")
    text = Calibration(list(encode_prompts(codec, prompts, source.facts.context)), frozenset(), "")
    if not restore(text, path):
        with contextlib.closing(Hardware().open(source, kv="int8")) as backend:
            list(write_answers(backend, text.samples, codec.stop_tokens, lambda: False))
        save_samples(text.samples, path)
    return text.answered


def is_text(piece: bytes) -> bool:
    return bool(piece) and b"\0" not in piece and piece.decode(errors="ignore").encode() == piece


def main(work: Path, names: list[str]) -> None:
    numbers: dict[bytes, int] = {}
    samples = []
    for name in names:
        source = find_source(name, Hardware())

        def renumbered(tokens, spell=source.codec.tokenizer.token_bytes):
            return [numbers.setdefault(spell(token), len(numbers)) for token in tokens]

        for s in answers(source, work / f"{Path(name).stem}.npz"):
            top = list(map(renumbered, s.top))
            samples.append(Sample(renumbered(s.tokens), s.start, s.is_text, top, s.logprobs))

    pieces, use = list(numbers), np.zeros(len(numbers))
    for s in samples:  # the square root favours tokens that are plausible in many answers
        use += np.sqrt(np.bincount(np.ravel(s.top), np.exp(s.logprobs).ravel(), len(use)))
    kept = [i for i in np.argsort(-use, kind="stable") if is_text(pieces[i])][:MOST_PIECES]
    places = np.full(len(pieces) + 1, -2, np.int16)
    places[kept], places[-1] = range(len(kept)), -1

    tables = successor_tables(samples, np.array(kept))
    keys, successors = places[tables.keys], places[tables.successors]
    useful = (successors >= 0) & (tables.logprobs > FAINTEST_LOGPROB)
    rows = np.flatnonzero((keys > -2).all(axis=1) & useful.any(axis=1))
    rows = rows[np.lexsort(keys[rows].T)]  # neighbours are then alike, and compress well
    surprises = np.where(useful, -tables.logprobs / common.LOGPROB_STEP, 0).round()
    np.savez_compressed(
        Path(common.__file__).with_name(common.NAME),
        pieces=np.frombuffer(b"\0".join(pieces[i] for i in kept), np.uint8),
        keys=keys[rows],
        successors=np.where(useful, successors, -1)[rows].astype(np.int16),
        surprises=surprises[rows].astype(np.uint8),
    )
    print(f"{sum(len(s.top) for s in samples)} positions, {len(rows)} keys, {len(kept)} tokens")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
