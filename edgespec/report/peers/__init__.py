"""The other engines that a benchmark measures. `docs/peers.md` says how each is set."""

from edgespec.errors import UsageError
from edgespec.report.peers.contract import Peer, PeerAbsent, PeerSetup

__all__ = ["PEERS", "Peer", "PeerAbsent", "PeerSetup", "open_peer"]

PEERS = ("llama.cpp", "onnxruntime-genai", "optimum")


def open_peer(name: str, setup: PeerSetup) -> Peer:
    """Load a peer, converting the models first unless the cache holds them."""
    if name not in PEERS:
        raise UsageError(f"unknown peer {name!r}: choose from {', '.join(PEERS)}")
    try:  # only here, since a phone benchmarks with none of the packages that converting needs
        from edgespec.report.peers.genai import GenaiPeer
        from edgespec.report.peers.llama import LlamaPeer
        from edgespec.report.peers.optimum import OptimumPeer
    except ImportError as error:
        raise PeerAbsent(f"converting a model needs the package {error.name}") from error
    if name == OptimumPeer.name:
        return OptimumPeer(setup)
    return LlamaPeer(setup) if name == LlamaPeer.name else GenaiPeer(setup)
