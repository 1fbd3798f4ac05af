"""Prompts are reused across conversations, and through a folder across processes."""

import random
import shutil

import pytest
from tiny_models import write_bundle, write_tiny_checkpoint

import edgespec
from edgespec.errors import EdgespecError

PROMPT = random.Random(0).choices(range(5, 300), k=900)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    made = {"llama": {}, "other": {"seed": 1}, "qwen2": {"family": "qwen2", "sliding_window": 100}}
    folder = tmp_path_factory.mktemp("bundles")
    for name, extra in made.items():
        source = write_tiny_checkpoint(folder / f"{name}-in", max_position_embeddings=4096, **extra)
        write_bundle(source, folder / name, "int4")
    return folder


def answer(model, prompt=PROMPT):
    result = model.generate(prompt, raw=True, max_tokens=6, logprobs=2)
    return result.stats.cached_tokens, result.logprobs


def in_a_new_model(bundle, folder, prompt=PROMPT, **options):
    with edgespec.load(bundle, prompt_cache=folder, threads=1, **options) as model:
        return answer(model, prompt)


@pytest.mark.parametrize(("name", "kv"), [("llama", "int8"), ("llama", "int4"), ("qwen2", "f16")])
def test_alternating_conversations_each_reuse_all_of_their_prompt(bundles, name, kv):
    system = {"role": "system", "content": "qxz" * 60}
    chats, lengths = [[system] for _ in range(4)], [0] * 4
    with (
        edgespec.load(bundles / name, kv=kv) as model,
        edgespec.load(bundles / name, kv=kv) as cold,
    ):
        for turn in range(12):
            (chat := chats[turn % 4]).append({"role": "user", "content": f"{turn}" * 70})
            result, _ = model.generate(chat, max_tokens=9, logprobs=1), cold.reset()
            assert result.logprobs == cold.generate(chat, max_tokens=9, logprobs=1).logprobs
            assert result.stats.cached_tokens >= lengths[turn % 4]
            lengths[turn % 4] = result.stats.prompt_tokens
            chat.append({"role": "assistant", "content": result.text})


def test_a_common_opening_is_held_once(bundles):
    with edgespec.load(bundles / "llama") as model:
        answer(model)
        one = model.target.cache_bytes
        for last in range(5, 10):
            assert answer(model, [*PROMPT[:-1], last])[0] == len(PROMPT) - 1
        assert one < model.target.cache_bytes < 1.5 * one


def test_the_least_recent_conversation_goes_when_memory_is_short(bundles):
    prompts = [[first, *PROMPT[:600]] for first in range(5, 13)]
    with edgespec.load(bundles / "llama", kv="f16", prompt_cache_memory=1) as model:
        for prompt in prompts:
            assert answer(model, prompts[0])[0] == 600 or prompt is prompts[0]
            answer(model, prompt)
            assert model.target.cache_bytes <= 1 << 20
        assert answer(model, prompts[1])[0] == 0


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
def test_a_folder_outlasts_the_model_and_changes_no_bit(bundles, tmp_path, name, kv):
    longer, turned = PROMPT + PROMPT[:200], [*PROMPT[:600], *PROMPT[:99]]
    reused = []
    for prompt in (PROMPT, PROMPT, longer, PROMPT, turned, turned):
        cached, logprobs = in_a_new_model(bundles / name, tmp_path, prompt, kv=kv)
        assert logprobs == in_a_new_model(bundles / name, None, prompt, kv=kv)[1]
        reused.append(cached)
    assert reused[:4] == [0, 899, 900, 899] and reused[5] == 698
    assert reused[4] == 600 or kv == "int4" or name == "qwen2"  # which have given pages back


def test_a_further_turn_writes_only_what_it_adds(bundles, tmp_path):
    in_a_new_model(bundles / "llama", tmp_path)
    before = {path.name: path.stat().st_ino for path in tmp_path.iterdir()}
    in_a_new_model(bundles / "llama", tmp_path, PROMPT + PROMPT[:50])
    after = {path.name: path.stat().st_ino for path in tmp_path.iterdir()}
    assert (len(after), len(after.items() & before.items())) == (4, 3)


def test_files_are_private_bounded_and_the_only_ones_removed(bundles, tmp_path):
    folder = tmp_path / "cache"
    in_a_new_model(bundles / "llama", folder)
    (folder / "notes.kv").write_text("mine")
    options = {"prompt_cache_size": 1, "kv": "f16"}
    for first in range(5, 12):
        in_a_new_model(bundles / "llama", folder, [first, *PROMPT], **options)
    ours = [path.stat() for path in folder.iterdir() if path.name != "notes.kv"]
    assert 0.9 < sum(state.st_size for state in ours) / 2**20 <= 1
    assert {state.st_mode & 0o77 for state in [*ours, folder.stat()]} == {0}
    assert (folder / "notes.kv").read_text() == "mine"
    assert in_a_new_model(bundles / "llama", folder, [11, *PROMPT], **options)[0] == 900


def test_other_weights_or_another_precision_share_nothing(bundles, tmp_path):
    in_a_new_model(bundles / "llama", tmp_path)
    assert in_a_new_model(bundles / "other", tmp_path)[0] == 0
    assert in_a_new_model(bundles / "llama", tmp_path, kv="f16")[0] == 0
    assert in_a_new_model(bundles / "llama", tmp_path)[0] == 899


@pytest.mark.parametrize("damage", ["empty", "cut", "bit", "token", "version", "foreign"])
def test_a_damaged_or_foreign_file_is_ignored_and_replaced(bundles, tmp_path, damage):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    _, expected = in_a_new_model(bundles / "llama", ours)
    in_a_new_model(bundles / "other", theirs)
    by_depth = [sorted(f.iterdir(), key=lambda p: -p.stat().st_mtime_ns) for f in (ours, theirs)]
    for depth in (1, 3):
        path = by_depth[0][depth]
        content = bytearray(path.read_bytes())
        content[{"version": 8, "token": 40}.get(damage, len(content) // 2)] ^= 2
        path.write_bytes(content[: {"empty": 0, "cut": 3000}.get(damage)])
        if damage == "foreign":
            shutil.copy(by_depth[1][depth], path)
        assert in_a_new_model(bundles / "llama", ours) == (256 * depth, expected)
        assert in_a_new_model(bundles / "llama", ours) == (899, expected)


def test_a_folder_that_vanishes_costs_only_a_warning(bundles, tmp_path, caplog):
    with edgespec.load(bundles / "llama", prompt_cache=tmp_path / "cache") as model:
        (tmp_path / "cache").rmdir()
        assert answer(model)[1] == answer(model)[1]
    assert caplog.text.count("cannot write the prompt cache") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"backend": "onnx"}, "native"), ({"kv": "zipcache"}, "zipcache"), ({}, "cannot keep")],
)
def test_what_cannot_work_is_refused(bundles, tmp_path, options, cause):
    (tmp_path / "file").touch()
    with pytest.raises(EdgespecError, match=cause):
        edgespec.load(bundles / "llama", prompt_cache=tmp_path / "file", **options)


def test_the_native_cache_refuses_pages_that_do_not_fit(bundles):
    with edgespec.load(bundles / "llama") as model:
        answer(model)
        full, empty = model.scheduler.idle_sequence().cache, model.target.new_cache()
        pages = full.save_pages(0, 128)
        for start, end, given in ((0, 128, pages[:-1]), (0, 64, pages), (1, 129, pages)):
            with pytest.raises(ValueError):
                empty.load_pages(start, end, given)
        empty.load_pages(0, 128, pages)
        assert empty.resume(500) == 128
