"""A benchmark says how far to trust it."""

import dataclasses
import json
import math
import os
import random
import re
import subprocess
import sys
import time

import pytest
from commands import command
from made_up_reports import full_report

from edgespec.report.render.page import render_page

FLAGS = ["--limit", 3, "--max-tokens", 12, "--early-exit", "off", "--pass-context", 8]


@pytest.mark.parametrize("prompts", [2, 4, 6, 12])
def test_the_interval_holds_the_true_ratio_95_times_in_100(prompts):
    from edgespec.report.bench.summary import ratio_interval

    chance, held = random.Random(0), 0
    for _ in range(2000):
        logs = [chance.gauss(math.log(1.5), 0.2) for _ in range(prompts)]
        low, high = ratio_interval(
            math.exp(sum(logs) / prompts), list(map(math.exp, logs)), [1] * prompts
        )
        held += low < 1.5 < high
    assert held / 2000 == pytest.approx(0.95, abs=0.015)


@pytest.mark.slow
def test_with_nothing_drafted_there_is_no_headline(tiny_source, tmp_path):
    files = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html"]
    _, shown, _ = command("bench", tiny_source, "--backend", "onnx", *FLAGS, *files)
    page = (tmp_path / "report.html").read_text()
    for text in (shown, page):
        assert "no gain to measure" in text and "over edgespec plain" not in text
        assert not re.search(
            r"\b(peers?|draft(?! token))\b",
            re.sub("<style>.*</style>", "", text, flags=re.DOTALL),
            re.IGNORECASE,
        )
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert all(row["speedup_interval"] for row in rows if row["category"] == "all")


def test_a_headline_has_its_interval_and_acceptance_its_counts():
    page = render_page(full_report())
    assert re.search(r"2\.25x</b>over edgespec plain.*95% interval 2\.\d\d-2\.\d\dx", page)
    assert "speculative: 1,200 to 12 passes" in page


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_busy_machine_is_noticed_and_told():
    from edgespec.report.bench.summary import watch_contention

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        contention = watch_contention(len(os.sched_getaffinity(0)))
        time.sleep(0.5)
        cores = contention()
        other.kill()
    report = full_report()
    busy = dataclasses.replace(
        report, device=dataclasses.replace(report.device, contended_cores=cores)
    )
    assert "machine was busy" in render_page(busy) and "machine was busy" not in render_page(report)
