"""What each engine's arithmetic loses on a GGUF file, against the file's own weights in float32.

python tools/gguf_loss.py FILE PROMPTS COUNT
"""

import sys

import numpy as np

import edgespec
from edgespec.backends.top import log_softmax
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.pipeline import open_source
from edgespec.prompts import even_sample, read_prompts

PROMPT_TOKENS, ANSWER_TOKENS = 64, 48  # of a longer prompt, its end is kept
ENGINES = {
    "native": {"backend": "native"},
    "native, kv=int8": {"backend": "native", "kv": "int8"},
    "llama.cpp": {"backend": "gguf"},
}


def main(file: str, path: str, count: str) -> None:
    with edgespec.load(file) as model:
        prompts = [
            model.codec.encode_prompt(each.messages)[-PROMPT_TOKENS:]
            for each in even_sample(read_prompts(path), int(count))
        ]
        answers = model.generate_many(prompts, raw=True, max_tokens=ANSWER_TOKENS)
    texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    wanted, losses = log_softmax(float_logits(open_source(file), texts)), {}
    for name, options in ENGINES.items():
        with edgespec.load(file, **options) as model:
            found = log_softmax(np.concatenate([model.logits(text) for text in texts]))
        losses[name] = (np.exp(wanted) * (wanted - found)).sum(axis=1, dtype=np.float64)
    for name, loss in losses.items():
        error = (loss - losses["llama.cpp"]).std() / len(loss) ** 0.5
        print(f"{name}: KL {loss.mean():.6f} over {len(loss)} tokens; paired error {error:.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
