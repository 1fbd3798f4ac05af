"""Says how likely each of several topics is for a text, without generating anything."""

import argparse
import math
import sys

import edgespec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("topics", nargs="+")
    given = parser.parse_args()
    prompt = f"Text: {given.text}\nThis text is about"
    with edgespec.load(given.model) as model:
        scores = model.score(prompt, [f" {topic}" for topic in given.topics], raw=True)
    weights = [math.exp(score - max(scores)) for score in scores]
    for weight, topic in sorted(zip(weights, given.topics, strict=True), reverse=True):
        print(f"{weight / sum(weights):4.0%} {topic}")


if __name__ == "__main__":
    try:
        main()
    except edgespec.EdgespecError as error:
        sys.exit(str(error))
