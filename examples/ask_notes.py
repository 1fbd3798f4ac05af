"""Answers a question from a folder of notes, and names the notes that it read."""

import argparse
import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import edgespec

PASSAGES = 3
ANSWER_TOKENS = 128


def search(folder: Path, question: str) -> list[tuple[str, str]]:
    """The paragraphs that best match the question's words, each with its file's name."""
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE notes USING fts5(name, text, tokenize=porter)")
        for path in sorted(folder.rglob("*")):
            if path.suffix.lower() in (".md", ".txt") and path.is_file():
                name = path.relative_to(folder).as_posix()
                paragraphs = re.split(r"\n\s*\n", read(path).strip())
                index.executemany(
                    "INSERT INTO notes VALUES (?, ?)", ((name, p) for p in paragraphs)
                )
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)) or '""'
        query = "SELECT name, text FROM notes WHERE text MATCH ? ORDER BY rank LIMIT ?"
        return index.execute(query, (words, PASSAGES)).fetchall()


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text.")


def prompt_for(question: str, passages: list[tuple[str, str]]) -> str:
    notes = "\n\n".join(text for _, text in reversed(passages))  # the best comes last
    return f"Notes:\n{notes}\n\nAnswer from the notes, in one sentence. {question}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    given = parser.parse_args()
    if not (passages := search(given.folder, given.question)):
        sys.exit(f"No .md or .txt file in {given.folder} matches the question.")
    with edgespec.load(given.model) as model:
        room = model.context - ANSWER_TOKENS
        while passages[1:] and len(model.tokenize(prompt_for(given.question, passages))) > room:
            passages.pop()
        prompt = prompt_for(given.question, passages)
        for chunk in model.stream(prompt, max_tokens=ANSWER_TOKENS, thinking=False):
            print(chunk.answer, end="", flush=True)
    print("\n\nFrom:", ", ".join(dict.fromkeys(name for name, _ in passages)))


if __name__ == "__main__":
    try:
        main()
    except (edgespec.EdgespecError, OSError) as error:
        sys.exit(str(error))
