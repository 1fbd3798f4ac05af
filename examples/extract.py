"""Turns each line of a file into a JSON record that fits a schema."""

import argparse
import json
import sys
from pathlib import Path

import llguidance  # noqa: F401 - schemas need it, and a frozen program gets it only by this line

import edgespec

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
    },
    "required": ["name", "city", "age"],
    "additionalProperties": False,
}
INSTRUCTION = "Give the person's name, city and age as JSON."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    given = parser.parse_args()
    try:
        lines = given.file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        sys.exit(f"{given.file} is not UTF-8 text.")
    if not (prompts := [f"{line}\n\n{INSTRUCTION}" for line in lines if line.strip()]):
        sys.exit(f"{given.file} is empty.")
    with edgespec.load(given.model) as model:
        results = model.generate_many(prompts, json_schema=SCHEMA, thinking=False)
    for number, result in enumerate(results, 1):
        if result.finish_reason != "stop":
            sys.exit(f"Record {number} was cut short.")
        print(json.dumps(json.loads(result.answer)))


if __name__ == "__main__":
    try:
        main()
    except (edgespec.EdgespecError, OSError) as error:
        sys.exit(str(error))
