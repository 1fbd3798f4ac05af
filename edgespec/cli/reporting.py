"""The flags that `bench` and `eval` share, and the files that they end with."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgespec.errors import UsageError
from edgespec.files import write_whole
from edgespec.options import as_flag, check_options, option, whole


@dataclasses.dataclass(frozen=True)
class Reporting:
    prompts: Path | None = option(
        None, "JSON Lines or text. By default, a built-in set.", metavar="FILE"
    )
    limit: int | None = option(None, "Use an even sample of N prompts.", whole(1), metavar="N")
    json: Path | None = option(None, "Write the report as JSON.", metavar="FILE")
    html: Path | None = option(None, "Write the report as one page.", metavar="FILE")
    early_exit: list[str] | None = option(
        None,
        "A setting to compare on every prompt (repeatable), all, or off. "
        "By default, the usual settings on four prompts.",
        metavar="METHOD",
        type=list[str] | None,
    )
    near_ties: list[float] | None = option(
        None,
        "A share for near-ties, to compare on every prompt (repeatable).",
        metavar="SHARE",
        type=list[float] | None,
    )
    smaller: str | None = option(
        None, "A smaller model to show beside early exit. By default, the draft.", metavar="MODEL"
    )

    def __post_init__(self) -> None:
        """Before the work starts, so that a mistyped path does not cost the results."""
        check_options(self, as_flag)
        for path in filter(None, (self.json, self.html)):
            if path.is_dir():
                raise UsageError(f"cannot write {path}: it is a folder")
            if not path.parent.is_dir():
                raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise UsageError(f"cannot write {path}: permission denied")

    def write(self, report: Any, page: Callable[[Any], str]) -> None:
        if self.json:
            _write(self.json, json.dumps(dataclasses.asdict(report), indent=1) + "\n")
        if self.html:
            _write(self.html, page(report))


def _write(path: Path, text: str) -> None:
    """A full disk leaves the earlier file as it was."""
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
    else:
        write_whole(path, text.encode())
