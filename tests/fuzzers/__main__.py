import faulthandler
import importlib
import sys
import time
from collections import Counter

HANG_SECONDS = 60

name, bundle, seconds, seed = [*sys.argv[1:], "0"][:4]
counts, end = Counter(), time.monotonic() + float(seconds)
faulthandler.enable()
for outcome in importlib.import_module(f"fuzzers.{name}").outcomes(bundle, int(seed)):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    counts[outcome] += 1
    if time.monotonic() > end:
        break
print(name, "with seed", seed, dict(counts))
