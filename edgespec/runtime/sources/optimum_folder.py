"""A folder that `optimum-cli export onnx` wrote."""

import contextlib
import glob
from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.integrity import OpenFile
from edgespec.errors import UsageError
from edgespec.runtime.backends import onnx_providers as providers
from edgespec.runtime.backends.chained import Chained
from edgespec.runtime.backends.contract import Backend
from edgespec.runtime.backends.onnx_agreement import check_agreement, check_once
from edgespec.runtime.backends.onnx_copies import private_copy
from edgespec.runtime.backends.opening import Hardware
from edgespec.runtime.backends.optimum import OptimumLine
from edgespec.runtime.grammar import GrammarFactory
from edgespec.runtime.sources.contract import Facts
from edgespec.runtime.text.codec import TextCodec
from edgespec.runtime.text.description import TokenizerFile


@dataclass(frozen=True)
class OptimumFolder:
    location: Path
    graph: Path
    facts: Facts
    codec: TextCodec
    tokenizer_file: TokenizerFile
    head_shape: tuple[int, int]  # the key heads, and their size
    tables: None = None
    depths: None = None
    draft: None = None

    def grammar_factory(self) -> GrammarFactory:
        return GrammarFactory(self.tokenizer_file, self.facts.vocabulary, self.codec.stop_tokens)

    def open(self, hardware: Hardware, context: int, kv: str | None = None) -> Backend:
        if kv not in (None, "f16"):
            raise UsageError(f"kv={kv} needs a bundle: optimum's graph has a float cache")
        vocabulary, provider = self.facts.vocabulary, providers.find_provider(hardware.provider)
        graph, files = self.graph, list(self.location.glob(f"{glob.escape(self.graph.name)}*"))
        if len(files) > 1:  # its weights are in a file of their own
            graph = private_copy({path.name: OpenFile(path) for path in files}) / graph.name

        def line_on(provider: providers.Provider) -> OptimumLine:
            return OptimumLine(graph, provider, hardware.threads, vocabulary, self.head_shape)

        backend = Chained(line := line_on(provider), "onnx", vocabulary, context)
        if provider.name != providers.CPU.name:
            placement = providers.node_placement(line.session, provider)

            def check() -> float:
                reference = Chained(line_on(providers.CPU), "onnx", vocabulary, context)
                with contextlib.closing(reference):
                    return check_agreement(backend, reference, vocabulary, provider.name)

            stamp = self.graph.resolve(), self.graph.stat().st_mtime_ns
            check_once(self.facts.source, (stamp, providers.identity(provider)), placement, check)
        return backend
