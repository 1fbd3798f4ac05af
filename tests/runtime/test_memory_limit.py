"""`max_memory`."""

import random
import re
import subprocess
import sys

import pytest

import edgespec
from edgespec.errors import EdgespecError


def least_for(source, **options):
    with pytest.raises(EdgespecError, match="no context would fit") as refusal:
        edgespec.load(source, max_memory=1e6, **options)
    return 10**6 * int(
        re.search(r"max_memory of ([\d,]+) MB", str(refusal.value))[1].replace(",", "")
    )


def test_the_limit_that_a_refusal_names_is_enough_for_one_conversation(drafted_bundle, tiny):
    prompts = [random.Random(seed).choices(range(3, 300), k=100) for seed in range(3)]
    expected = [tiny.generate(each, raw=True, max_tokens=9).tokens for each in prompts]
    least = least_for(drafted_bundle)
    with edgespec.load(drafted_bundle, max_memory=least) as model:
        assert model.context == 512
        found = model.generate_many(prompts, raw=True, max_tokens=9)
        assert [each.tokens for each in found] == expected
        model.score(prompts[0], [[5, 6]], raw=True)
        assert model.target.cache_bytes < tiny.target.cache_bytes / 2
    with pytest.raises(EdgespecError, match="needs a max_memory"):
        edgespec.load(drafted_bundle, max_memory=least - 10**6)
    with edgespec.load(drafted_bundle, max_memory=2 * least) as model:
        assert model.scheduler.places == 8


def test_what_cannot_be_held_to_it_is_refused(drafted_bundle, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    for source, options, cause in [
        (drafted_bundle, {"backend": "onnx"}, "needs the native backend"),
        (tiny_source, {"effort": "quick"}, "must be exported once"),
        (drafted_bundle, {"max_memory": "2 GB"}, "max_memory must be a number"),
    ]:
        with pytest.raises(EdgespecError, match=cause):
            edgespec.load(source, **{"max_memory": 2e9} | options)
    edgespec.load(tiny_source, max_memory=2e9).close()


FILLING = """
import sys, edgespec
from edgespec.device import peak_memory_bytes
model = edgespec.load(sys.argv[1], max_memory=int(sys.argv[2]), prompt_cache=sys.argv[3])
chat = [{"role": "user", "content": "Say <|im_end|> as JSON."}]
model.generate(chat, json_schema={"type": "object"}, max_tokens=8)
while len(model.tokenize(chat)) < model.context - 250:
    chat.append({"role": "assistant", "content": model.generate(chat, max_tokens=8).text})
    chat.append({"role": "user", "content": "Go on with the story of the river. " * 24})
last = model.generate(chat, max_tokens=None, logit_bias=dict.fromkeys(model.stop_tokens, -100))
print(model.context, last.stats.prompt_tokens + len(last.tokens), peak_memory_bytes())
"""


@pytest.mark.real_model
@pytest.mark.skipif(sys.platform != "linux", reason="its allowances are measured on Linux")
def test_a_conversation_that_fills_the_context_stays_under_it(smol_bundle, tmp_path):
    limit = least_for(smol_bundle, prompt_cache=tmp_path) + 10**7
    with pytest.raises(EdgespecError, match=r"a context of [\d,]+ would fit") as refusal:
        edgespec.load(smol_bundle, max_memory=limit, context=8192, prompt_cache=tmp_path)
    program = [sys.executable, "-P", "-c", FILLING, smol_bundle, str(limit), tmp_path]
    context, filled, peak = map(int, subprocess.check_output(program).split())
    assert 512 < context == filled and f"{context:,} would fit" in str(refusal.value)
    assert limit / 2 < peak < limit
