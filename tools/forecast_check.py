"""Sets `edgespec estimate`'s ranges beside measurements, each model in a process of its own.

python tools/forecast_check.py MODEL ...
"""

import json
import subprocess
import sys
from statistics import median

CONTEXT, ANSWER, RUNS = 512, 48, 3


def measure(name: str) -> dict[str, float]:
    import edgespec
    from edgespec.device import peak_memory_bytes

    with edgespec.load(name) as model:
        settings = {"max_tokens": ANSWER, "logit_bias": dict.fromkeys(model.stop_tokens, -100)}
        prompt, runs = list(range(1000, 1000 + CONTEXT - ANSWER)), []
        for _ in range(RUNS):
            model.reset()
            runs.append(model.generate(prompt, raw=True, speculate="off", **settings).stats)
    return {
        "tokens_per_second": median(each.tokens_per_second for each in runs),
        "prefill_tokens_per_second": median(len(prompt) / each.prefill_seconds for each in runs),
        "peak_bytes": peak_memory_bytes(),
    }


def output_of(*arguments: str) -> dict:
    return json.loads(subprocess.check_output([sys.executable, *arguments]))


def main(*names: str) -> None:
    for name in names:
        ranges = output_of("-m", "edgespec", "estimate", name, "--json", f"--context={CONTEXT}")
        print(name)
        for figure, value in output_of(__file__, "--measure", name).items():
            low, high = ranges[figure]
            verdict = "inside" if low <= value <= high else "OUTSIDE"
            share = value / (low * high) ** 0.5
            print(f"  {figure}: {value:,.1f}, {share:.2f} of the middle, {verdict}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(*sys.argv[1:])
