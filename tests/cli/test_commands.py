"""The commands as a user runs them, each in its own process."""

import json
import subprocess
import sys

import pytest
from commands import command

import edgespec
from edgespec.report.bench import figures


def test_run_streams_the_librarys_answer_and_one_line_of_figures(drafted_bundle):
    with edgespec.load(drafted_bundle) as model:
        wanted = model.generate("Hi\nthere", max_tokens=20, temperature=0.7, seed=3).text
    flags = ["--max-tokens", 20, "--temperature", 0.7, "--seed", 3]
    given = command("run", drafted_bundle, "Hi\nthere", *flags)
    piped = command("run", drafted_bundle, *flags, stdin=b"\xef\xbb\xbfHi\r\nthere\r\n")
    for status, answer, log in (given, piped):
        assert (status, answer) == (0, wanted + "\n")
        assert log.count("tokens/s") == 1


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["run", "./absent", "Hi"], 1, "absent"),
        (["run", "BUNDLE", "Hi", "--top-p", "2"], 2, "top_p"),
        (["run", "BUNDLE", "Hi", "--kv", "int4", "--backend", "onnx"], 2, "native backend"),
        (["run", "BUNDLE"], 2, "empty"),
        (["export", "SOURCE", "-o", "BUNDLE"], 1, "--force"),
        (["export", "SOURCE", "-o", "unused", "--trim-vocab", "9"], 2, "--draft"),
        (["bench", "BUNDLE", "--against", "vllm"], 2, "llama.cpp"),
        (["bench", "BUNDLE", "--only", "prefill"], 2, "long-context"),
        (["bench", "BUNDLE", "--long-context", "500"], 2, "context of 512"),
        (["bench", "BUNDLE", "--json", "/absent/report.json"], 2, "report.json"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(
    drafted_bundle, tiny_source, arguments, status, cause
):
    paths = {"BUNDLE": drafted_bundle, "SOURCE": tiny_source}
    found, output, log = command(*(paths.get(word, word) for word in arguments))
    assert (found, output, log.count("\n")) == (status, "", 1)
    assert cause in log


@pytest.mark.slow
def test_bench_needs_no_prompts_and_its_figures_agree(drafted_bundle, tmp_path):
    files = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html"]
    status, output, log = command(
        "bench", drafted_bundle, "--max-tokens", 24, "--temperature", 0.8, *files
    )
    assert status == 0, log
    report = json.loads((tmp_path / "report.json").read_text())
    rows = {row["method"]: row for row in report["rows"] if row["category"] == figures.ALL}
    assert len(rows) == 6
    assert all(row["identical"] for row in report["rows"])
    plain, fast = rows[figures.PLAIN], rows[figures.DEFAULT]
    assert plain["speedup"] == plain["tokens_a_pass"] == plain["mbsu"] == 1
    assert fast["speedup"] == pytest.approx(fast["tokens_per_second"] / plain["tokens_per_second"])
    assert fast["peak_memory_bytes"] > report["workload"]["target_bytes"]
    assert [cost["rows"] for cost in report["pass_costs"]] == [1, 2, 4, 8, 12, 16]
    assert all(point["headless_mbsu"] >= point["mbsu"] > 0 for point in report["trimming"])
    coverages = [point["coverage"] for point in report["trimming"]]
    assert coverages == sorted(coverages)
    assert coverages[0] < coverages[-1] == 1
    assert figures.DEFAULT in output
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_importing_is_light():
    program = "import sys, edgespec; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert not {"numpy", "onnxruntime", "tokenizers", "typer", "rich", "huggingface_hub"} & set(
        modules
    )


def test_an_install_that_only_runs_names_the_package_that_export_needs(tiny_source, tmp_path):
    script = "import sys, edgespec.cli; sys.modules['safetensors'] = sys.modules['onnx_ir'] = None"
    arguments = ["export", tiny_source, "-o", tmp_path / "bundle"]
    command = [sys.executable, "-P", "-c", f"{script}; edgespec.cli.main()", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs the package" in done.stderr and "Traceback" not in done.stderr
