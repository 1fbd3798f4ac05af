"""Each bundle's KL against the curve of llama.cpp's files, at the bundle's own size.

python tools/quality_figures.py PROMPTS FOLDER CHECKPOINT BUNDLE...

Every model reads the same tokens, so the ratio's interval resamples the prompts for all at once.
Scores are kept in FOLDER by name: delete a bundle's after exporting it again.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

import edgespec
from edgespec.cache import shelf
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.progress import silent
from edgespec.prompts import read_prompts
from edgespec.report.peers import PeerSetup
from edgespec.report.quality.cases import prompt_cases
from edgespec.report.quality.divergence import score_case, summarize
from edgespec.report.quality.llama_quants import Quantisation, measure_quantisation
from edgespec.report.quality.recording import reference_records
from edgespec.report.quality.reference import float_bundle
from edgespec.report.quality.store import Store

MAX_TOKENS = 224
CURVE = "IQ4_XS", "Q4_K_M", "Q5_K_M"  # Q4_0 lies above it
ENGINES = "", " on native"


class Exam:
    def __init__(self, prompts, folder, checkpoint, model):
        self.folder, self.checkpoint, self.threads = folder, checkpoint, model.hardware.threads
        self.cases = prompt_cases(prompts, model.codec, model.context, MAX_TOKENS)
        reference = float_bundle(checkpoint, silent)
        self.store = Store(shelf("eval"), reference, "native")
        self.records = reference_records(
            self.cases, self.store, reference, model, model.hardware, silent
        )

    def score(self, reader):
        pairs = zip(self.cases, self.records, strict=True)
        return [score_case(reader, case, record.reply.tokens, self.store) for case, record in pairs]

    def bundle(self, path):
        """Its size, and its scores by prompt."""
        if not self._path(path.name).exists():
            with edgespec.load(path, kv="f16", backend="native") as model:
                scores = self.score(model.scheduler.idle_sequence())
                np.savez(self._path(path.name), model.source.facts.file_bytes, *scores)
        return self._saved(path.name)

    def peer(self, kind):
        """The same, for each engine."""
        names, scores = [kind + engine for engine in ENGINES], []
        if not self._path(names[-1]).exists():
            setup = PeerSetup(
                target=self.checkpoint.name,
                draft=None,
                precision="f16",
                threads=self.threads,
                context=max(len(case.prompt) for case in self.cases) + MAX_TOKENS,
                stop_tokens=self.checkpoint.stop_tokens,
                cache=shelf("peers"),
                notify=lambda message: None,
            )

            def score(reader, _):
                scores.append(self.score(reader))
                return {}

            peer = measure_quantisation(Quantisation(kind), self.checkpoint, setup, score, silent)
            assert not peer.absent, peer.absent
            for name, each in zip(names, scores, strict=True):
                np.savez(self._path(name), peer.weight_bytes, *each)
        return {name: self._saved(name) for name in names}

    def _path(self, name):
        return self.folder / f"{name}.npz"

    def _saved(self, name):
        with contextlib.closing(np.load(self._path(name))) as saved:
            size, *scores = saved.values()
        return int(size), scores


def over_curve(ours, peers):
    """The curve joins the peers' logarithms of KL, and goes straight on past its ends."""
    peers = sorted(peers, key=lambda peer: peer[0])
    pair = peers[:2] if ours[0] < peers[1][0] else peers[1:]
    share = (ours[0] - pair[0][0]) / (pair[1][0] - pair[0][0])
    sums = np.array([[rows[:, 0].sum() for rows in scores] for _, scores in (ours, *pair)])
    count = sums.shape[1]
    draws = np.random.default_rng(0).integers(count, size=(4000, count))
    own, left, right = sums[:, np.vstack([np.arange(count), draws])].sum(axis=2)
    ratios = own / (left ** (1 - share) * right**share)
    return "{:.2f} ({:.2f} to {:.2f})".format(ratios[0], *np.percentile(ratios[1:], (2.5, 97.5)))


def describe(name, size, scores):
    found = summarize(scores)
    return (
        f"{name}: {size / 1e6:.0f} MB, {found.tokens} tokens, KL {found.kl.value:.4f} "
        f"({found.kl.low:.4f} to {found.kl.high:.4f}), same top token {found.agreement.value:.1%}"
    )


def main(prompts, folder, checkpoint, *bundles):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with edgespec.load(bundles[0], backend="native") as model:
        exam = Exam(read_prompts(prompts), Path(folder), open_checkpoint(checkpoint), model)
    peers = {}
    for kind in ("Q4_0", *CURVE):
        for name, peer in exam.peer(kind).items():
            peers[name] = peer
            print(describe(name, *peer), flush=True)
    for path in map(Path, bundles):
        print(describe(path.name, *(ours := exam.bundle(path))))
        for engine in ENGINES:
            ratio = over_curve(ours, [peers[kind + engine] for kind in CURVE])
            print(f"  over the curve{engine}: {ratio}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
