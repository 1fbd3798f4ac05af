"""The target's answers as a draft with another tokenizer reads them, and should have guessed."""

from collections import defaultdict
from math import exp, log

from edgespec.export.calibrate.answers import Sample
from edgespec.export.calibrate.calibration import Calibration
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.text.contract import first_difference
from edgespec.text.spelling import Spelling


class Respelling:
    """It changes nothing for a draft that has the target's token ids."""

    def __init__(self, target: Checkpoint, draft: Checkpoint) -> None:
        self._codec, self.spelling = draft.codec, None
        if first_difference(target.codec.tokenizer, draft.codec.tokenizer) is not None:
            self.spelling = Spelling(target.codec.undated, draft.codec.undated, draft.name)

    def of_all(self, calibration: Calibration) -> Calibration:
        if not self.spelling:
            return calibration
        controls = self._codec.control_tokens
        return Calibration(list(map(self.of, calibration.samples)), controls, calibration.stage)

    def of(self, sample: Sample) -> Sample:
        """A token's first piece takes its probability. Its other pieces follow for certain."""
        if not (spelling := self.spelling):
            return sample
        prompt = [piece for each in spelling.whole(sample.tokens[: sample.start]) for piece in each]
        spelt = Sample(prompt, len(prompt), sample.is_text)
        answer = sample.tokens[sample.start :]
        spelt.tokens += [piece for token in answer for piece in spelling.pieces(token)]
        for token, top, logprobs in zip(answer, sample.top, sample.logprobs, strict=False):
            shares: defaultdict[int, float] = defaultdict(float)
            for candidate, logprob in zip(top, logprobs, strict=True):
                shares[spelling.pieces(candidate)[0]] += exp(max(logprob, -50))
            firsts, rest = sorted(shares, key=lambda p: -shares[p]), spelling.pieces(token)[1:]
            spelt.top += [firsts, *([piece] for piece in rest)]
            spelt.logprobs += [[min(log(shares[p]), 0) for p in firsts], *([0.0] for _ in rest)]
        return spelt
