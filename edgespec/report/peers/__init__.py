"""The other engines that a benchmark measures. `docs/peers.md` says how each is set."""

from collections.abc import Callable

from edgespec.report.peers.asked import PEERS, Asked, parse_peers
from edgespec.report.peers.contract import Peer, PeerAbsent, PeerSetup

__all__ = ["PEERS", "Asked", "Peer", "PeerAbsent", "PeerSetup", "open_peer", "parse_peers"]


def open_peer(asked: Asked, setup: PeerSetup) -> Peer:
    try:  # only here, since a phone benchmarks with none of the packages that converting needs
        from edgespec.report.peers.genai import GenaiPeer
        from edgespec.report.peers.llama import LlamaPeer
        from edgespec.report.peers.openvino import OpenVinoPeer
        from edgespec.report.peers.optimum import OptimumPeer
        from edgespec.report.peers.served import ServedPeer
    except ImportError as error:
        raise PeerAbsent(f"converting a model needs the package {error.name}") from error
    if asked.program:
        return ServedPeer(asked, asked.program, setup)
    packages: dict[str, Callable[[PeerSetup], Peer]] = {
        LlamaPeer.name: LlamaPeer,
        OpenVinoPeer.name: OpenVinoPeer,
        GenaiPeer.name: GenaiPeer,
        OptimumPeer.name: OptimumPeer,
    }
    return packages[asked.name](setup)
