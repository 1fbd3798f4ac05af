"""Runs the commands as a user does, each in its own process."""

import contextlib
import os
import select
import subprocess
import sys
import time

EDGESPEC = [sys.executable, "-P", "-m", "edgespec"]


def command(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*EDGESPEC, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self.screen = descriptor, ""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def wait_for(self, text=None, times=1):
        """With no text, until the program ends."""
        deadline = time.monotonic() + 60
        while text is None or self.screen.count(text) < times:
            assert select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]
            shown = b""
            with contextlib.suppress(OSError):
                shown = os.read(self._descriptor, 1 << 16)
            if not shown:
                assert text is None, self.screen
                break
            self.screen += shown.decode(errors="replace")
        return self.screen


@contextlib.contextmanager
def on_a_terminal(*program):
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        list(map(str, program)), env=os.environ | {"TERM": "xterm"}, **streams
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(ours)
        finally:
            process.kill()
            os.close(ours)
