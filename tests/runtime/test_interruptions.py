"""Ctrl-C, signal handlers and forks. Each runs in a process of its own, which a hang would end."""

import os
import subprocess
import sys

import pytest

COUNT = os.environ.get("EDGESPEC_TEST_INTERRUPTS", "25")  # of each call, at random moments
START = """
import os, random, signal, sys, threading, time, edgespec
model = edgespec.load(sys.argv[1], backend=sys.argv[2], threads=2)
def answer(tokens=6):
    return model.generate("Tell me about rain.", max_tokens=tokens).tokens
expected = answer()
"""
# Python runs a signal's handler as a function is entered or returns.
INTERRUPT_EVERYWHERE = """
def interrupted_at(step):
    def hook(frame, event, argument):
        nonlocal step
        if event in ("call", "c_return") and (step := step - 1) < 0:
            raise KeyboardInterrupt
    sys.setprofile(hook)
    try:
        answer(3)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return step < 0
sys.unraisablehook = lambda _: None
step = 0
while interrupted_at(step):
    assert answer() == expected, step
    step += 1 + (step > 1500) * 20
assert step > 300
"""
INTERRUPT_AT_RANDOM = """
def interrupt(*_):
    if armed:
        raise KeyboardInterrupt
def load():
    return edgespec.load(sys.argv[1], backend=sys.argv[2], threads=2)
def reloaded():
    with load() as again:
        return again.generate("Tell me about rain.", max_tokens=6).tokens
def stream():
    return list(model.stream("Tell me about rain.", max_tokens=6))[-1].result.tokens
signal.signal(signal.SIGALRM, interrupt)
sys.unraisablehook, luck, armed = (lambda _: None), random.Random(0), False
for call, then in [(answer, stream), (stream, answer), (load, reloaded)]:
    started = time.perf_counter()
    call()
    seconds, left = time.perf_counter() - started, int(sys.argv[3])
    while left:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, luck.uniform(1e-6, seconds))
            call()
            armed = False
        except KeyboardInterrupt:
            armed, left = False, left - 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert then() == expected
"""
CLOSE_IN_A_HANDLER = """
run = model.target.run
model.target.run = lambda batch: signal.raise_signal(signal.SIGTERM) or run(batch)
signal.signal(signal.SIGTERM, lambda *_: model.close())
try:
    answer()
except edgespec.EdgespecError as error:
    assert "closed" in str(error)
else:
    raise AssertionError
"""
FORK = """
done = threading.Event()
def work():
    while not done.is_set():
        answer(100)
(thread := threading.Thread(target=work)).start()
for _ in range(5):
    time.sleep(0.01)
    if os.fork() == 0:
        signal.alarm(10)
        try:
            answer()
        except edgespec.EdgespecError as error:
            model.close()
            del model, error
            os._exit(7)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 7:
        os._exit(1)
done.set()
thread.join()
assert answer() == expected
"""


@pytest.mark.parametrize("backend", ["native", "onnx"])
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(INTERRUPT_EVERYWHERE, marks=pytest.mark.slow),
        INTERRUPT_AT_RANDOM,
        CLOSE_IN_A_HANDLER,
        FORK,
    ],
    ids=["everywhere", "random", "handler", "fork"],
)
def test_nothing_hangs_or_changes_an_answer(drafted_bundle, script, backend):
    command = [sys.executable, "-P", "-c", START + script, drafted_bundle, backend, COUNT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90 + int(COUNT))
    assert done.returncode == 0, done.stderr
