"""Writes a summary beside each text file that is dropped on it. Freeze it with PyInstaller."""

import argparse
import sys
from pathlib import Path

import edgespec

MAX_MEMORY = 2 * 10**9
SUMMARY_TOKENS = 96


def model_beside_the_program() -> Path:
    home = Path(sys.executable if getattr(sys, "frozen", False) else __file__).parent
    for path in (home / "model", *sorted(home.glob("*.gguf"))):
        if path.exists():
            return path
    sys.exit(f"Put a bundle named model, or a GGUF file, in {home}.")


def show_progress(stage: str, done: int, total: int) -> None:
    print(f"\r{stage}: {done / total:.0%}".ljust(50), end="", file=sys.stderr, flush=True)


def summarise(model: edgespec.Model, path: Path) -> Path:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text.")
    if not text:
        sys.exit(f"{path} is empty.")
    if (output := path.with_name(f"{path.stem}.summary.txt")).exists():
        sys.exit(f"{output} already exists.")
    prompt = f"{text}\n\nSummarise the text above in two sentences."
    if (extra := len(model.tokenize(prompt)) + SUMMARY_TOKENS - model.context) > 0:
        sys.exit(f"{path} is too long for this model, by {extra} tokens.")
    result = model.generate(
        prompt, max_tokens=SUMMARY_TOKENS, thinking=False, progress=show_progress
    )
    output.write_text(result.answer + "\n", encoding="utf-8")
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", help="by default, the one beside this program")
    given = parser.parse_args()
    source = given.model or model_beside_the_program()
    with edgespec.load(source, max_memory=MAX_MEMORY, progress=show_progress) as model:
        for path in given.files:
            print(f"\nWrote {summarise(model, path)}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (edgespec.EdgespecError, OSError) as error:
        sys.exit(f"\n{error}")
