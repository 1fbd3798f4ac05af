"""GGUF files that hold only a draft head: Gemma 4's assistant, or Qwen3.5's drafting layer."""

from edgespec.bundle.layout import MTP, tensor_shapes
from edgespec.errors import UsageError
from edgespec.gguf.header import GgufHeader
from edgespec.gguf.layout import ASSISTANT
from edgespec.gguf.settings import Keys
from edgespec.gguf.tensors import architecture_of, native_tensors
from edgespec.sources import AssistantHead, DraftHead, MtpHead, Source


def is_head(header: GgufHeader) -> bool:
    drafts = any(name.endswith(".nextn.eh_proj.weight") for name in header.tensors)
    is_alone = not any(name.startswith("blk.0.") for name in header.tensors)
    return header.get("general.architecture", str) == ASSISTANT or (drafts and is_alone)


def refuse_head(header: GgufHeader) -> None:
    if is_head(header):
        raise UsageError(f"{header.path} is only a draft head: name it as the draft of its model")


def read_gguf_head(header: GgufHeader, target: Source) -> DraftHead:
    a, path = architecture_of(header), header.path
    if header.get("general.architecture", str) == ASSISTANT:
        width = Keys(header, ASSISTANT).whole("embedding_length_out")
        a, ends = AssistantHead.fitted(path, a, width, target)
        return AssistantHead.of(
            path, native_tensors(header, path.stem, a, tensor_shapes(a) | ends), target
        )
    shapes = {n: s for n, s in tensor_shapes(a).items() if not n.startswith("layers.")}
    if not any(name.startswith(MTP) for name in shapes):
        raise header.damage("its settings give no place to its drafting layer")
    return MtpHead.within(native_tensors(header, path.stem, a, shapes), path, target)
