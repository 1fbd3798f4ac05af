"""A quick slice of each fuzzer. tools/fuzz.sh runs them for long, under sanitizers."""

import importlib
from itertools import islice

import pytest

COUNTS = {"bundles": 300, "checkpoints": 80, "gguf_files": 60, "requests": 400, "schemas": 400}


@pytest.mark.parametrize("name", COUNTS)
def test_any_input_runs_or_is_refused(drafted_bundle, name):
    outcomes = importlib.import_module(f"fuzzers.{name}").outcomes(drafted_bundle, 0)
    assert set(islice(outcomes, COUNTS[name])) == {"ran", "refused"}
