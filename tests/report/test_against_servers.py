"""`edgespec bench` from end to end, against mock servers that bring their own quantiser."""

import json
import os
import sys

import pytest
from commands import command
from mock_llama_server import requests, write_mock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the mock is a script"),
]


@pytest.fixture
def bench(drafted_bundle, tiny_source, tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise ImportError('hidden')")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "EDGESPEC_CACHE": str(tmp_path / "cache")}

    def run(*flags):
        files = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html"]
        models = [drafted_bundle, "--checkpoint", tiny_source, "--draft", tiny_source]
        status, output, log = command("bench", *models, *flags, *files, env=env)
        assert status == 0, log
        return json.loads((tmp_path / "report.json").read_text()), output

    return run


def test_the_report_leads_with_the_fastest_peer_on_each_figure(bench, tmp_path):
    program = write_mock(tmp_path / "llama")
    program.with_name("fails").write_text("-ctk q8_0")
    flags = ["--against", f"llama.cpp={program}", "--long-context", 100]
    report, output = bench(
        *flags, "--limit", 2, "--max-tokens", 8, "--only", "prompts,passes,long-context"
    )
    leads = [(e["figure"], e["prompt_tokens"], e["method"]) for e in report["leads"]]
    assert next(iter(report)) == "leads" and "Against the fastest peer" in output
    assert leads[0] == ("decoding", None, "llama.cpp draft model")
    assert leads[1][0] == "whole requests"
    assert leads[2] == ("prefill", None, "llama.cpp for prefill")
    assert [lead[:2] for lead in leads[3:]] == [("prefill", 100), ("decoding", 100)]
    theirs = [lead["speeds"][1] for lead in report["leads"] if lead["speeds"]]
    assert theirs == pytest.approx([200, 2000, 2000, 100])
    (note,) = report["peers"]
    assert "AVX2" in note["description"] and "the mock cannot do that" in note["remarks"][0]
    if peak := report["device"]["int8_peak"]:
        work, cost, long = report["workload"], report["pass_costs"][-1], report["long_context"][1]
        assert long["prefill_peak_share"] == pytest.approx(2000 * work["body_weights"] / peak)
        rate = cost["rows"] * work["target_weights"] / cost["seconds"]
        assert cost["peak_share"] == pytest.approx(rate / peak)
    pids = [each["pid"] for each in requests(program)]
    assert len(set(pids)) == len(pids)


def test_long_context_alone_tunes_no_speculation(bench, tmp_path):
    program = write_mock(tmp_path / "ik", fork=True)
    flags = ["--against", f"ik_llama.cpp={program},llama.cpp", "--long-context", 90]
    report, _ = bench(*flags, "--only", "long-context")
    assert report["rows"] == report["pass_costs"] == report["trimming"] == []
    assert {lead["peer"] for lead in report["leads"]} == {"ik_llama.cpp"}
    assert "not installed" in report["peers"][1]["absent_because"]
    assert not any("draft" in each["flags"] for each in requests(program))
    assert "A prompt of 90 tokens" in (tmp_path / "report.html").read_text()
