"""`export --format gguf`: a finished bundle's very weights, as GGUF files."""

import shutil
from pathlib import Path
from typing import Any

from edgespec.bundle.manifest import Bundle
from edgespec.bundle.traffic import trimmed_rows
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf import keys
from edgespec.gguf.convert.model import write_stored, write_trimmed
from edgespec.progress import Progress

_STAGE = "Writing GGUF"


def write_gguf_folder(
    bundle: Bundle,
    target: Checkpoint,
    draft: Checkpoint | None,
    kv: str | None,
    folder: Path,
    progress: Progress,
) -> None:
    manifest, extra = bundle.manifest, dict[str, Any]({keys.CACHE: kv} if kv else {})
    progress(_STAGE, 0)
    if learnt := manifest.speculation:
        extra[keys.TABLES] = learnt.tables
        shutil.copyfile(bundle.folder / learnt.tables, folder / learnt.tables)
        copied = [
            name for name in manifest.files if name == learnt.tables or name.startswith("licences/")
        ]
        extra[keys.FILES] = [f"{manifest.files[name].sha256} {name}" for name in copied]
        if learnt.draft_agreement is not None:
            extra[keys.AGREEMENT] = float(learnt.draft_agreement)
    if draft and manifest.draft:
        extra[keys.DRAFT] = keys.DRAFT_NAME
        write_stored(folder / keys.DRAFT_NAME, draft, bundle, manifest.draft, {})
        if trimmed_rows(manifest.draft):
            extra[keys.TRIMMED_DRAFT] = keys.TRIMMED_NAME
            write_trimmed(folder / keys.TRIMMED_NAME, draft, bundle, manifest.draft)
    write_stored(folder / keys.TARGET_NAME, target, bundle, manifest.target, extra)
    if (licences := bundle.folder / "licences").is_dir():
        shutil.copytree(licences, folder / licences.name)
    progress(_STAGE, 1)
