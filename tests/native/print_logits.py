"""Prints a hash of each named model's logits, for a prompt and then a tree."""

import hashlib
import sys

import edgespec
from edgespec.backends.contract import Segment

if __name__ == "__main__":
    tokens = [3 + 37 * i % 300 for i in range(200)]
    for name in sys.argv[1:]:
        with edgespec.load(name, backend="native", threads=2) as model:
            cache = model.target.new_cache()
            [prompt] = model.target.run([Segment(cache, tokens, range(-1, 199), 8)])
            cache.commit(range(200))
            [tree] = model.target.run([Segment(cache, tokens[:5], [-1, -1, 0, 1, 1], 5)])
            print(hashlib.sha256(prompt.tobytes() + tree.tobytes()).hexdigest())
