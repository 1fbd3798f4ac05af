"""Fits a low-rank map in closed form: reduced-rank ridge regression (Mukherjee and Zhu, 2011)."""

from dataclasses import dataclass

import numpy as np

from edgespec.quant.search import Floats

_RIDGE = 1.0  # times the inputs' width, in rows: the fewer rows there are, the more it shrinks


@dataclass(frozen=True)
class LowRank:
    norm: Floats  # [inputs]; evens the channels out, which 8-bit arithmetic needs
    inward: Floats  # [rank, inputs]
    outward: Floats  # [outputs, rank]
    bias: Floats  # [outputs]

    def __call__(self, inputs: Floats) -> Floats:
        outputs: Floats = inputs @ (self.inward * self.norm).T @ self.outward.T + self.bias
        return outputs


def fit_low_rank(inputs: Floats, targets: Floats, rank: int) -> LowRank:
    """[rows, inputs] and [rows, outputs]. Of all maps of this rank, the least squared error."""
    rows, width = inputs.shape
    centre, mean = inputs.mean(axis=0), targets.mean(axis=0)
    norm = 1 / np.sqrt(np.square(inputs).mean(axis=0) + 1e-6)
    centred = inputs - centre
    centred *= norm
    moments, crossed = centred.T @ centred, centred.T @ targets
    ridge = _RIDGE * width * max(float(np.diag(moments).mean()) / rows, 1e-6)
    whole = np.linalg.solve(moments + ridge * np.eye(width, dtype=np.float32), crossed)
    outward = np.linalg.eigh(whole.T @ crossed)[1][:, : -rank - 1 : -1]
    inward = (whole @ outward).T
    # The sizes go to the second matrix, so that the values between the two are alike.
    sizes = np.sqrt(np.einsum("ri,ri->r", inward @ moments, inward) / rows) + 1e-12
    inward, outward = inward / sizes[:, None], outward * sizes
    return LowRank(norm, inward, outward, mean - outward @ (inward @ (centre * norm)))
