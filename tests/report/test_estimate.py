"""`estimate`, and the profile that `doctor` writes for it."""

import json
import shutil

import pytest
from commands import command

import edgespec
from edgespec.errors import UsageError
from edgespec.gguf.header import NATIVE_TYPES
from edgespec.progress import silent
from edgespec.report.estimate.describing import describe
from edgespec.report.estimate.forecast import forecast
from edgespec.report.estimate.profile import read_profile

RANGES = ("tokens_per_second", "prefill_tokens_per_second", "peak_bytes")


def made_up(speed=1e9):
    rates = dict.fromkeys(NATIVE_TYPES, speed)
    speeds = {"decoding": rates, "prefill": rates, "attention": 1e18, "layer_seconds": 1e-12}
    return {"version": 1, "cpu": "[/red] Phone", "memory": 4e9, "speeds": speeds}


@pytest.mark.slow
def test_doctors_file_serves_as_the_device(drafted_bundle, tmp_path):
    file = tmp_path / "device.json"
    assert command("doctor", "--json", file)[:2] == (0, "")
    assert set(read_profile(file, NATIVE_TYPES).speeds.decoding) == set(NATIVE_TYPES)
    for flags in ((), ("--device", file)):
        found = json.loads(command("estimate", drafted_bundle, "--json", *flags)[1])
        assert all(0 < found[name][0] < found[name][1] <= 1.6 * found[name][0] for name in RANGES)


def test_a_checkpoint_needs_only_its_configuration(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "bare").mkdir()
    shutil.copy(tiny_source / "config.json", folder)
    [described] = describe(folder, silent)
    with edgespec.load(tiny_source) as model:
        real = model.source.tensors.description
    assert (described.tensors, described.kv_bits) == (real.tensors, real.kv_bits)
    (file := tmp_path / "device.json").write_text(json.dumps(made_up()), "utf-16")
    status, shown, _ = command("estimate", folder, "--device", file)
    assert status == 0 and "[/red] Phone" in shown and "4.00 GB" in shown


def test_speed_follows_the_device_and_memory_the_context(drafted_bundle, tiny, tmp_path):
    def on(speed, context):
        (file := tmp_path / "device.json").write_text(json.dumps(made_up(speed)), "utf-8-sig")
        return forecast(describe(drafted_bundle, silent), read_profile(file, NATIVE_TYPES), context)

    slow, fast, long, facts = on(1e9, 1), on(3e9, 1), on(1e9, 512), tiny.source.facts
    low, high = slow.tokens_per_second
    assert low < 1e9 / (facts.body_weights + facts.vocabulary * facts.hidden) < high
    assert fast.tokens_per_second[0] == pytest.approx(3 * low)
    assert long.tokens_per_second[0] < low and long.peak_bytes > slow.peak_bytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[" * 10**5, "recursion"),
        ("[]", "no usable profile"),
        ('{"cpu": "x"}', "lacks 'version'"),
        (json.dumps(made_up() | {"version": 2}), "newer edgespec"),
        (json.dumps(made_up() | {"speeds": None}), "no native backend"),
        (json.dumps(made_up(float("nan"))), "must be a number"),
        (" " * (1 << 21), "over 1 MB"),
    ],
    ids=range(8),
)
def test_a_bad_profile_is_refused(text, cause, tmp_path):
    (file := tmp_path / "device.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_profile(file, ["Q4_0"])
