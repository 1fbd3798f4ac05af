"""Damages a GGUF file's header, then runs it, imports it, and runs it on llama.cpp if installed."""

import importlib.util
import random
import struct
import tempfile
from pathlib import Path

from gguf_files import rewrite, wide_file
from tiny_models import write_tiny_checkpoint

import edgespec
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.writing import write_manifest
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.export.pipeline import open_source
from edgespec.gguf.convert.model import write_gguf
from edgespec.gguf.header import NATIVE_TYPES, read_header
from edgespec.gguf.source import GgufFile
from fuzzers.mutating import scrambled

ODD = [struct.pack("<I", n) for n in (0, 1, 2, 3, 8, 9, 33, 319, 320, 4096, 2**31 - 1, 2**32 - 1)]
ODD += [struct.pack("<f", x) for x in (-1, 1e-40, 1e38, float("nan"))]


def outcomes(_, seed):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        path, bundle = Path(scratch) / "model.gguf", Path(scratch) / "out"
        bundle.mkdir()
        files = [sound_file(path, family) for family in ("llama3", "gemma3")]
        files.append(with_fields(rewrite(wide_file(path.parent / "wide"), path, NATIVE_TYPES)))
        openers = [lambda: native(path), lambda: edgespec.load(imported(path, bundle), threads=1)]
        if importlib.util.find_spec("llama_cpp"):
            openers.append(lambda: edgespec.load(path, backend="gguf", threads=1))
        while True:
            path.write_bytes(damaged(*chance.choice(files), chance))
            for opener in openers[: 2 + (chance.random() < 0.15)]:  # llama.cpp takes a second
                try:
                    with opener() as model:
                        model.generate("Hi <|im_end|>", max_tokens=3)
                except edgespec.EdgespecError:
                    yield "refused"
                else:
                    yield "ran"


def sound_file(path, family):
    write_gguf(
        open_checkpoint(
            str(
                write_tiny_checkpoint(
                    path.parent / family,
                    family=family,
                    query_pre_attn_scalar=32 if family == "gemma3" else None,
                )
            )
        ),
        path,
    )
    return with_fields(path)


def with_fields(path):
    """Its bytes, where its header ends, and where each name in the header ends."""
    header, whole = read_header(path), path.read_bytes()
    names = [name.encode() for name in (*header.metadata, *header.metadata, *header.tensors)]
    end = min(tensor.offset for tensor in header.tensors.values())
    return whole, end, [whole.index(name) + len(name) for name in names]


def damaged(whole, end, fields, chance):
    if (kind := chance.random()) < 0.3:
        return scrambled(whole[:end], chance) + whole[end:]
    if kind < 0.35:
        return whole[: chance.randrange(len(whole))]
    if kind < 0.45:
        return whole[:end] + scrambled(whole[end:], chance).ljust(len(whole) - end)
    place = chance.choice(fields) + chance.choice((4, 4, 4, 0, -4, 8, 12, 16, 20))
    return whole[:place] + chance.choice(ODD) + whole[place + 4 :]


def native(path):
    if reason := GgufFile(path).why_not_native:
        raise edgespec.EdgespecError(reason)
    return edgespec.load(path, threads=1)


def imported(path, folder):
    checkpoint = open_source(str(path))
    target = write_model(round_model(checkpoint, "target", "int4"), folder)
    return write_manifest(folder, Manifest(target, copy_text(checkpoint, folder))).folder
