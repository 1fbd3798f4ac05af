"""Stands in for a `llama-server` program. Its times follow from its flags, and nothing waits.

Flash attention prefills faster and decodes slower. Q4_K_M prefills faster and Q4_0 decodes
faster. A draft model doubles decoding. Every token of an answer is 7.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

QUANTISER = """import sys, pathlib
pathlib.Path(sys.argv[2]).write_text(sys.argv[3])"""


def write_mock(folder: Path, fork: bool = False) -> Path:
    """It logs requests beside itself, and dies on flags that hold the text of a file `fails`."""
    folder.mkdir(parents=True, exist_ok=True)
    server = f"{Path(__file__).read_text()}\nmain({fork})"
    for name, code in (("llama-server", server), ("llama-quantize", QUANTISER)):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{code}\n")
        (folder / name).chmod(0o755)
    return folder / "llama-server"


def requests(program: Path) -> list[dict]:
    """But for those that warm it up."""
    log = program.with_name("requests")
    found = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return [each for each in found if isinstance(each["prompt"], list)]


def main(fork: bool) -> None:
    here, words = Path(sys.argv[0]).parent, sys.argv[1:]
    flags = " ".join(words)
    if words in (["--version"], ["--help"]):
        print("version: 1 (mock)\n--port" + " --run-time-repack" * fork)
        return
    fails = here / "fails"
    print("system_info: n_threads = 1 | AVX2 = 1 | AVX512 = 0 |", flush=True)
    if fails.exists() and fails.read_text() in flags:
        sys.exit("error: the mock cannot do that")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"status": "ok"})

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with (here / "requests").open("a") as log:
                print(json.dumps(asked | {"flags": flags, "pid": os.getpid()}), file=log)
            read, count = len(asked["prompt"]), asked["n_predict"]
            if fails.exists() and fails.read_text() == f"{read} tokens":
                print("out of memory", flush=True)
                os._exit(3)
            flash, k_quant, drafts = "-fa on" in flags, "Q4_K_M.gguf" in flags, "-md" in words
            step = (12 if flash else 10) * (1.5 if k_quant else 1) / (2 if drafts else 1)
            timings = {
                "prompt_n": read - 1 if (here / "reuses").exists() else read,
                "prompt_ms": read * (1 if flash else 2) * (0.5 if k_quant else 1),
                "predicted_n": count,
                "predicted_ms": (count - 1) * step,
                "draft_n_accepted": (count - 1) // 2 * drafts,
            }
            tokens = {} if fork else {"tokens": [7] * count}
            self.reply({"content": "7" * count, "timings": timings, **tokens})

        def reply(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    host, port = (words[words.index(flag) + 1] for flag in ("--host", "--port"))
    HTTPServer((host, int(port)), Handler).serve_forever()
