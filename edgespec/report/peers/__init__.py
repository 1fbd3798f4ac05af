"""The other engines that a benchmark measures. `docs/peers.md` says how each is set."""

from edgespec.errors import UsageError
from edgespec.report.peers.contract import Peer, PeerAbsent, PeerSetup
from edgespec.report.peers.genai import GenaiPeer
from edgespec.report.peers.llama import LlamaPeer

__all__ = ["PEERS", "Peer", "PeerAbsent", "PeerSetup", "open_peer"]

_KINDS = {kind.name: kind for kind in (LlamaPeer, GenaiPeer)}
PEERS = tuple(_KINDS)


def open_peer(name: str, setup: PeerSetup) -> Peer:
    """Load a peer, converting the models first unless the cache holds them."""
    if name not in _KINDS:
        raise UsageError(f"unknown peer {name!r}: choose from {', '.join(PEERS)}")
    return _KINDS[name](setup)
