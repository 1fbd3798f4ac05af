"""Benchmark reports with invented figures, as large and as bare as real ones can be."""

from dataclasses import replace

from edgespec.report.bench import figures
from edgespec.report.bench.figures import (
    Device,
    LongContext,
    PassCost,
    PeerNote,
    Report,
    Row,
    TrimPoint,
    Workload,
)
from edgespec.report.bench.leads import leads
from edgespec.report.bench.summary import with_peak_shares
from edgespec.report.quality.figures import LOSSLESS, SMALLER, Estimate, Tradeoff, Tradeoffs

CATEGORIES = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
MARKUP = "[/b]<script>&\"'\x1b[2J"
OUR_SPEEDS = {
    figures.PLAIN: 20.0,
    figures.DEFAULT: 45.0,
    figures.NO_DRAFT: 31.0,
    figures.WHOLE_HEAD: 43.0,
    figures.SAMPLED_PLAIN: 19.5,
    figures.SAMPLED: 39.0,
}
PEER_SPEEDS = {
    "llama.cpp plain": 15.0,
    "llama.cpp draft model": 25.0,
    "llama.cpp lookup": 17.0,
    "onnxruntime-genai plain": 12.5,
    "onnxruntime-genai draft model": 14.0,
    "onnxruntime-genai lookup": 13.0,
}


def full_report(categories=CATEGORIES) -> Report:
    rows = [
        _row(category, method, speed if "plain" in method else speed * (0.8 + index % 5 / 10))
        for index, category in enumerate(categories)
        for method, speed in (OUR_SPEEDS | PEER_SPEEDS).items()
    ]
    rows += [_row(figures.ALL, *pair) for pair in (OUR_SPEEDS | PEER_SPEEDS).items()]
    report = Report(
        Device("Example CPU @ 2.60GHz (family 6, model 106)", "native", "avx512vnni", 2, 22e9,
               int8_peak=660e9),
        Workload("example/Target-1.7B", "example/Draft-135M", "int4", 30, 128, 0.8, 963_000_000,
                 1_711_000_000, 66_000_000, 1.4, 1_610_000_000),
        rows,
        [
            PassCost(engine, context, n, max(first, first / 2 + n * slope) + n * context * 1e-6)
            for engine, first, slope in (("edgespec", 0.05, 0.005), ("llama.cpp", 0.066, 0.02))
            for context in (128, 1024)
            for n in (1, 2, 4, 8, 16, 32)
        ],
        [
            TrimPoint(n, n == 16384, coverage, 60_000_000 + 324 * n, 0.004, 2.9, 2.5, speed, 2.6)
            for n, coverage, speed in (
                (4096, 0.91, 42.0), (8192, 0.955, 44.0), (16384, 0.984, 45.0), (49152, 1.0, 43.0)
            )
        ],
        [
            PeerNote("llama.cpp", "0.3.38, Q4_0", None, {"plain": "2 threads", "lookup": "n=3"}),
            PeerNote("onnxruntime-genai", "0.9, int4", None, {"plain": "accuracy level 4"}),
        ],
        long_context=[
            LongContext("edgespec", "plain", 4096, 1, 120.0, 15.0),
            LongContext("llama.cpp", "Q4_K_M; -fa on", 4096, 1, 60.0, 5.0),
            LongContext("llama.cpp", "Q4_0; -fa off", 4096, 1, 30.0, 6.0),
        ],
    )  # fmt: skip
    return with_peak_shares(replace(report, leads=leads(report)))


def early_exit_report() -> Report:
    def point(name, method, speedup, agreement):
        same, kl = Estimate(agreement, None, None), Estimate(1 - agreement, None, None)
        return Tradeoff(name, method, 20 * speedup, speedup, speedup, None, same, kl, [])

    points = [
        point("full model", "full model", 1.0, 1.0),
        point(LOSSLESS, LOSSLESS, 2.25, 1.0),
        point("example/Draft-135M-with-a-very-long-name", SMALLER, 6.0, 0.6),
        *(point(f"skipdecode:speedup={n}", "skipdecode", n, 1 / n) for n in (1.5, 2, 3)),
    ]
    return replace(full_report(), early_exit=Tradeoffs(30, 3000, points))


def empty_report() -> Report:
    report = full_report()
    workload = replace(report.workload, draft=None, draft_bytes=None, temperature=None)
    return Report(replace(report.device, backend="onnx", kernels=None), workload, [], [], [], [])


def one_token_report() -> Report:
    """No answer went past its first token, and each curve has one point."""
    report = full_report(["qa"])
    rows = [
        replace(row, tokens_per_second=0, spread=(0, 0), speedup=0, mbsu=0, acceptance_by_depth=[])
        for row in report.rows
    ]
    trimming = [replace(report.trimming[-1], tokens_per_second=0)]
    return replace(report, rows=rows, pass_costs=report.pass_costs[:1], trimming=trimming)


def markup_report() -> Report:
    """Twenty categories, and markup wherever a user's text can be."""
    report = full_report([MARKUP, "long" * 30, "数学" * 20, "W" * 40, *map(str, range(16))])
    return replace(
        report,
        workload=replace(report.workload, target=MARKUP, draft=MARKUP),
        peers=[*report.peers, PeerNote("other", None, MARKUP, {})],
    )


def _row(category, method, speed) -> Row:
    ours, speculates, gain = method in OUR_SPEEDS, "plain" not in method, speed / 20
    return Row(
        category=category,
        method=method,
        tokens_per_second=speed,
        spread=(0.8 * speed, 1.4 * speed),
        speedup=gain,
        request_speedup=gain**0.5,
        first_token_seconds=0.84,
        prompt_tokens_per_second=171.0
        if ours
        else 90.0
        if method == "onnxruntime-genai plain"
        else 50,
        tokens_a_pass=1.4 * gain if speculates else 1.0,
        rows_a_pass=7.3 if ours else None,
        draft_passes_a_round=3.1 if ours and speculates else None,
        acceptance_by_depth=[(gain / 3) ** n**0.6 for n in range(1, 11)]
        if ours and speculates
        else None,
        mbsu=(1.2 * gain if speculates else 1.0) if ours else None,
        bytes_a_token=8e8 / gain if ours else None,
        bandwidth_share=0.73 if ours else None,
        python_share=0.031 if ours else None,
        peak_memory_bytes=1_210_000_000 if method == figures.DEFAULT else None,
        identical=method != "llama.cpp lookup",
        speedup_interval=(0.9 * gain, 1.1 * gain),
        drafted=5000 * speculates if ours else None,
        passes_by_depth=[1200 // n**2 for n in range(1, 11)] if ours and speculates else None,
        prompt_speeds=[speed * (1 + (len(method) * n % 5) / 50) for n in range(5)],
    )
