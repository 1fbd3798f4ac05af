import asyncio
import threading

import pytest

import edgespec

PROMPTS = [f"Story {number}: " + "and then " * number for number in range(20)]


def watch_batches(model, monkeypatch):
    sizes, run = [], model.target.run
    monkeypatch.setattr(model.target, "run", lambda batch: sizes.append(len(batch)) or run(batch))
    return sizes


@pytest.mark.parametrize("backend", ["native", "onnx"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 4}], ids=str)
def test_awaited_answers_share_passes_and_are_those_of_generate(
    drafted_bundle, monkeypatch, backend, sampling
):
    async def streamed(prompt):
        return [
            t async for c in model.astream(prompt, max_tokens=150, **sampling) for t in c.tokens
        ]

    async def whole(prompt):
        return (await model.agenerate(prompt, max_tokens=150, **sampling)).tokens

    async def together():
        return await asyncio.gather(*((streamed, whole)[i % 2](p) for i, p in enumerate(PROMPTS)))

    with edgespec.load(drafted_bundle, backend=backend, threads=1) as model:
        alone = [model.generate(prompt, max_tokens=150, **sampling).tokens for prompt in PROMPTS]
        sizes = watch_batches(model, monkeypatch)
        assert asyncio.run(together()) == alone
    assert (max(sizes) > 2) == (backend == "native")


def test_a_cancelled_task_ends_its_answer_and_the_loop_stays_free(tiny, monkeypatch):
    entered, go, run, passes = threading.Event(), threading.Event(), tiny.target.run, []

    def held(batch):
        passes.append(entered.set())
        assert go.wait(20)
        return run(batch)

    async def main():
        task = asyncio.create_task(tiny.agenerate("Hi", max_tokens=400))
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.wait([task])
        go.set()

    monkeypatch.setattr(tiny.target, "run", held)
    asyncio.run(main())
    tiny.reset()  # which waits for what is running
    assert len(passes) == 1


def test_errors_reach_their_own_caller_alone(tiny):
    async def main():
        asked = tiny.agenerate("q" * 600), tiny.agenerate("Hi", max_tokens=3)
        return await asyncio.gather(*asked, return_exceptions=True)

    error, result = asyncio.run(main())
    assert "512" in str(error) and len(result.tokens) == 3
    tiny.close()
    with pytest.raises(edgespec.EdgespecError, match="closed"):
        asyncio.run(tiny.agenerate("Hi"))
