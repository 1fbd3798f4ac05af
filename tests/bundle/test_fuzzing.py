from collections import Counter
from itertools import islice

from fuzz_bundle import outcomes


def test_a_damaged_bundle_runs_or_is_refused(drafted_bundle):
    counts = Counter(islice(outcomes(drafted_bundle, seed=0), 500))
    assert min(counts["ran"], counts["refused"]) > 25
