"""Picks a repository's GGUF file by a tag such as Q4_K_M, as llama.cpp and Ollama spell them."""

import re
from collections.abc import Collection

from edgespec.errors import EdgespecError

DEFAULT_TAG = "Q4_K_M"
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|(?:BF|F|FP|MXFP|NVFP)\d+\w*)(?=[-./])", re.ASCII
)
_COMPANION = re.compile(r"imatrix|(?:mtp|dflash|dspark|eagle3)-")  # of a model, and none itself


def gguf_models(files: Collection[str]) -> list[str]:
    """One file for each model: the whole, or its first part."""
    return sorted(
        file
        for file in files
        if file.lower().endswith(".gguf")
        and "mmproj" not in _base(file).lower()
        and parts_of(file)[0] == file
    )


def parts_of(file: str) -> list[str]:
    if not (part := _PART.fullmatch(file)) or not int(part[3]):
        return [file]
    return [f"{part[1]}-{i:05}-of-{part[3]}{part[4]}" for i in range(1, int(part[3]) + 1)]


def matching(files: Collection[str], tag: str | None) -> list[str]:
    """The models that fit the tag best."""
    wanted = DEFAULT_TAG if tag is None or tag.lower() == "latest" else tag.upper()
    models, word = gguf_models(files), re.compile(rf"(?:^|[-./]){re.escape(wanted)}[-./]")
    proper = _proper(models)
    for found in (
        [file for file in models if file == tag],
        [file for file in models if wanted in (file.upper(), _base(file).upper())],
        [file for file in proper if _quantisation(file) == wanted],
        [file for file in proper if word.search(file.upper())],
    ):
        if found:  # some repositories hold a model both whole and in parts
            return [f for f in found if not _PART.fullmatch(f) or _whole(f) not in found]
    return []


def choose(files: Collection[str], tag: str | None, where: str) -> list[str]:
    """All the parts of the one model that has the tag."""
    if len(found := matching(files, tag)) > 1:
        raise EdgespecError(
            f"{where} has several files for {tag or DEFAULT_TAG}. "
            f"Put one's name after the colon: {', '.join(found)}"
        )
    if not found:
        if not (models := _proper(gguf_models(files))):
            raise EdgespecError(f"{where} has no GGUF model, so it takes no tag")
        tags = ", ".join(sorted({tag_of(file, files) for file in models}))
        raise EdgespecError(f"{where} has no {tag or DEFAULT_TAG}. Its tags are {tags}")
    parts = parts_of(found[0])
    if missing := next((part for part in parts if part not in files), None):
        raise EdgespecError(f"{where} lacks {missing}")
    return parts


def head_beside(model: str, files: Collection[str]) -> list[str]:
    """The model's own draft head, if its folder has one: of its quantisation, or else Q8_0."""
    prefix = model.removesuffix(_base(model)) + "mtp-"
    heads = [file for file in gguf_models(files) if file.startswith(prefix) and file != model]
    liked = (_quantisation(model), "Q8_0")
    return sorted(heads, key=lambda file: [_quantisation(file) != each for each in liked])[:1]


def tag_of(file: str, files: Collection[str]) -> str:
    """Its quantisation if that picks it, or else its name."""
    tag = _quantisation(file)
    return tag if tag and matching(files, tag) == [file] else file


def _proper(models: list[str]) -> list[str]:
    return [file for file in models if not _COMPANION.search(_base(file))] or models


def _quantisation(file: str) -> str | None:
    return next(reversed(_QUANTISATION.findall(file.upper())), None)


def _whole(file: str) -> str:
    return _PART.sub(r"\1\4", file)


def _base(file: str) -> str:
    return file.rpartition("/")[2]
