"""What a bundle's draft, its trimming and its fitting each gain, and whether any changes a token.

python tools/draft_gain.py PROMPTS COUNT BUNDLE [FITTED_BUNDLE]

Copies of the target take turns every few tokens. They share each prefill through a prompt cache,
and a whole request's time is that prefill's and the copy's own decoding.
"""

import sys
import tempfile
from collections import defaultdict
from statistics import geometric_mean

from speculation_gain import answer_in_turns, speed

import edgespec
from edgespec.prompts import Prompt, builtin_prompts, even_sample, read_prompts
from edgespec.report.bench.summary import ratio_interval

MAX_TOKENS = 96
SPLIT_OTHERWISE = (
    "请用三句话介绍长城的历史。",
    "Describe a trip to the beach 🏖️🌊 with many emoji, like 👨‍👩‍👧 and 🇳🇴.",
    "Fix this:\n```python\ndef f(xs):\n\tif len(xs)>=1234567:\n\t\treturn {'é':xs[::-1]\n```",
)


def open_methods(cache, bundle, fitted=None):
    """Each is a copy of the model, and its drafters."""
    names = {"plain": "off", "no draft": "suffix,recycle", "draft": "auto", "whole head": "auto"}
    methods = {name: (edgespec.load(bundle, prompt_cache=cache), names[name]) for name in names}
    methods["whole head"][0].speculation.draft.trim_head(0)
    if fitted:
        methods["fitted"] = edgespec.load(fitted, prompt_cache=cache), "auto"
    return methods


def mbsu(model, results, head_rows):
    share = model.draft_source.facts.pass_bytes(head_rows) / model.source.facts.pass_bytes()
    passes = sum(each.stats.target_passes + share * each.stats.draft_passes for each in results)
    return sum(len(each.tokens) - 1 for each in results) / passes


def report(methods, prompts, answers):
    """`answers` has a dictionary of results for each prompt."""
    categories = defaultdict(list)
    for prompt, results in zip(prompts, answers, strict=True):
        categories[prompt.category].append(results)

    def seconds(name, group):
        return sum(r["plain"].stats.prefill_seconds + r[name].stats.decode_seconds for r in group)

    def over(name, other):
        own, base = ([speed([r[each]]) for r in answers] for each in (name, other))
        gain = geometric_mean(own) / geometric_mean(base)
        return "{:.3f}x ({:.2f} to {:.2f}) {}".format(gain, *ratio_interval(gain, own, base), other)

    print(f"plain: {speed([r['plain'] for r in answers]):.1f} tokens a second")
    for name, (model, _) in list(methods.items())[1:]:
        own, rows = [r[name] for r in answers], model.speculation.draft.base_rows
        a_pass = sum(len(r.tokens) - 1 for r in own) / sum(r.stats.target_passes for r in own)
        whole = {c: round(seconds("plain", g) / seconds(name, g), 2) for c, g in categories.items()}
        changed = sum(r[name].tokens != r["plain"].tokens for r in answers)
        print(f"{name}: {over(name, 'plain')}; {over(name, 'draft')}; {a_pass:.2f} a pass")
        print(f"  MBSU {mbsu(model, own, rows):.3f}, with no head {mbsu(model, own, 1):.3f}")
        print(f"  whole requests {whole}; {changed} answers changed", flush=True)


def main(path, count, *bundles):
    with tempfile.TemporaryDirectory() as cache:
        methods = open_methods(cache, *bundles)
        modes = (False, True) if methods["plain"][0].codec.markers.thinks else (None,)

        def answer(prompt, methods=methods, **settings):
            results = answer_in_turns(methods.values(), prompt, max_tokens=MAX_TOKENS, **settings)
            return dict(zip(methods, results, strict=True))

        answer(builtin_prompts("calibration")[0], thinking=modes[0])  # to learn what a pass costs
        prompts = even_sample(read_prompts(path), int(count))
        for thinking in modes:
            print(f"thinking={thinking}")
            report(methods, prompts, [answer(prompt, thinking=thinking) for prompt in prompts])
        pair = {name: methods[name] for name in ("plain", "draft")}
        for text in SPLIT_OTHERWISE:
            for temperature in (0, 0.8):
                prompt = Prompt(messages=({"role": "user", "content": text},))
                settings = {"thinking": modes[0], "temperature": temperature, "seed": 1}
                plain, drafted = answer(prompt, pair, **settings).values()
                same, accepted = plain.tokens == drafted.tokens, drafted.stats.accepted
                print(f"{text[:12]!r} at {temperature}: same {same}, {accepted} accepted")


if __name__ == "__main__":
    main(*sys.argv[1:])
