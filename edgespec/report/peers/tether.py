"""A script that runs its arguments as a program until its own input closes.

The system closes that input however the parent ends, so the program never outlives the parent.
"""

import os
import signal
import subprocess
import sys
import threading


def main() -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the parent too, which decides
    program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def watch() -> None:
        os.read(0, 1)
        program.kill()

    threading.Thread(target=watch, daemon=True).start()
    status = program.wait()
    return 128 - status if status < 0 else status  # as a shell reports a signal


if __name__ == "__main__":
    sys.exit(main())
