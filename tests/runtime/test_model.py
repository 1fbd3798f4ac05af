import os
import pydoc
import shutil
import subprocess
import sys

import pytest
from scripted import make_speculation_cheap
from tiny_models import write_bundle, write_tiny_checkpoint

import edgespec
from edgespec import EdgespecError


def test_chunks_add_up_to_the_answer(tiny):
    chunks = list(
        make_speculation_cheap(tiny).stream("Hello", max_tokens=60, temperature=1, seed=4)
    )
    result = chunks[-1].result
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.tokens] == result.tokens
    assert result.text == tiny.codec.tokenizer.decode(result.tokens)
    assert sum(sum(chunk.guessed) for chunk in chunks) == result.stats.accepted > 0
    assert all(chunk.result is None for chunk in chunks[:-1])


@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
def test_a_reused_or_edited_prompt_gives_the_answer_of_a_cold_start(drafted_bundle, kv):
    first = [5 + i * 7 % 300 for i in range(300)]
    with edgespec.load(drafted_bundle, kv=kv) as warm, edgespec.load(drafted_bundle, kv=kv) as cold:

        def check(prompt):
            cold.reset()
            settings = {"raw": True, "max_tokens": 40}
            expected = cold.generate(prompt, speculate="off", **settings)
            result = make_speculation_cheap(warm).generate(prompt, **settings)
            assert result.tokens == expected.tokens
            assert expected.stats.cached_tokens == 0
            return result

        second = first + check(first).tokens + [9] * 100
        assert check(second).stats.cached_tokens == 339
        assert check([*second[:345], 11, 12]).stats.cached_tokens >= 339  # the last turn, edited
        reused = check([*first[:170], 11]).stats.cached_tokens
        assert reused == (64 if kv == "int4" else 170)  # no message ends there


def test_kv_bytes_count_values_and_scales(tmp_path):
    source = write_tiny_checkpoint(tmp_path / "source", head_dim=64, max_position_embeddings=2048)
    folder = write_bundle(source, tmp_path / "out", "int4").folder
    sizes = {}
    for kv in ("f16", "int8", "int4"):
        with edgespec.load(folder, kv=kv) as model:
            sizes[kv] = model.generate([7] * 1024, raw=True, max_tokens=1).stats.kv_bytes
    vectors = 2 * 2 * 2  # layers, key and value, heads
    assert sizes["f16"] == 1024 * vectors * 128
    assert sizes["int8"] == 1024 * vectors * 66
    assert sizes["int4"] == vectors * (960 * 34 + 128 * 66)


def test_a_long_prompt_is_refused_with_both_numbers(tiny):
    with pytest.raises(EdgespecError, match=r"513 tokens.*512"):
        tiny.stream([5] * 513, raw=True)
    assert tiny.generate([5] * 512, raw=True).finish_reason == "length"


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 1.1},
        {"top_k": -2},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"seed": "x"},
        {"speculate": "oracle"},
        {"speculate": None},
        {"early_exit": "layerskip"},
        {"stop": [""]},
        {"json_schema": "{"},
        {"max_token": 5},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_at_once_and_the_model_still_works(tiny, settings):
    with pytest.raises(EdgespecError, match=next(iter(settings))):
        tiny.stream("Hi", **settings)
    assert len(tiny.generate("Hi", max_tokens=3).tokens) == 3


@pytest.mark.parametrize("tokens", [[], [320], [-1], [1.5], "abc", None])
def test_bad_token_ids_are_refused(tiny, tokens):
    with pytest.raises(EdgespecError):
        tiny.logits(tokens)


@pytest.mark.parametrize(
    "settings",
    [{"backend": "tpu"}, {"threads": 0}, {"context": 513}, {"kv": "int3"}, {"provider": 3}],
    ids=str,
)
def test_a_bad_loading_argument_is_named(drafted_bundle, settings):
    with pytest.raises(EdgespecError, match=next(iter(settings))):
        edgespec.load(drafted_bundle, **settings)


@pytest.mark.parametrize("name", ["target.data", "draft.data", "speculation.bin", "edgespec.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_bundle_names_its_file(tmp_path, drafted_bundle, name, damage):
    path = shutil.copytree(drafted_bundle, tmp_path / "copy") / name
    if damage == "missing":
        path.unlink()
    else:
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(EdgespecError, match=name):
        edgespec.load(path.parent)


def test_reset_forgets_what_the_drafters_learnt(tiny):
    def passes():
        return tiny.generate("Hi", max_tokens=80, temperature=1, seed=1).stats.target_passes

    make_speculation_cheap(tiny, draft_pass=5)
    cold, warm = passes(), passes()
    tiny.reset()
    assert warm < cold / 2
    assert passes() == pytest.approx(cold, abs=2)


def test_a_closed_model_says_so(drafted_bundle):
    with edgespec.load(drafted_bundle) as model:
        chunks = model.stream("Hi")
        next(chunks)
    for call in (lambda: next(chunks), lambda: model.generate("Hi"), model.reset):
        with pytest.raises(EdgespecError, match="closed"):
            call()
    model.close()


def run_python(code, *arguments):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_running_imports_no_export_package(drafted_bundle, backend):
    code = (
        "import sys, edgespec; edgespec.load(sys.argv[1], backend=sys.argv[2]).generate('Hi');"
        "print({'torch', 'transformers', 'onnx', 'onnx_ir', 'huggingface_hub'} & set(sys.modules))"
    )
    assert run_python(code, drafted_bundle, backend).stdout.strip() == "set()"


def test_without_the_extension_it_runs_on_onnx_and_says_why(drafted_bundle):
    code = (
        "import sys; sys.modules['edgespec._native'] = None; import edgespec;"
        "model = edgespec.load(sys.argv[1]);"
        "print(model.backend, len(model.generate('Hi', max_tokens=30).tokens))"
    )
    done = run_python(code, drafted_bundle)
    assert done.stdout.split() == ["onnx", "30"]
    assert "without its C++ extension" in done.stderr


def test_none_means_no_stop_and_no_limit(tiny):
    result = tiny.generate("Hi", stop=None, max_tokens=None)
    assert result.tokens == tiny.generate("Hi", max_tokens=10_000).tokens
    assert len(result.tokens) > 256


@pytest.mark.parametrize("method", ["generate", "generate_many", "stream"])
def test_help_lists_the_keywords(tiny, method):
    shown = pydoc.render_doc(getattr(tiny, method))
    assert "max_tokens" in shown and "= 256" in shown and "json_schema" in shown
