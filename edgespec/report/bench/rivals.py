"""Opens the peers that a benchmark names, and keeps what its report says of each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec.cache import file_states
from edgespec.device import cpu_name
from edgespec.errors import EdgespecError
from edgespec.progress import Progress
from edgespec.report.bench.figures import FOR_PREFILL, PLAIN, PeerNote
from edgespec.report.bench.notebook import Notebook
from edgespec.report.bench.texts import TuningTexts
from edgespec.report.bench.tuning import Tuner, decoding, prefill
from edgespec.report.peers import Asked, Peer, PeerSetup, open_peer
from edgespec.report.peers.contract import ISA_LIMITS, Choice


@dataclass
class Rival:
    peer: Peer
    tuner: Tuner
    subject: object  # all that its speed depends on
    methods: dict[str, Choice] = field(default_factory=dict)  # those that answer the prompts

    def choose_methods(self) -> None:
        self.methods[PLAIN] = self.tuner.plain(decoding)
        if (choice := self.tuner.plain(prefill)) != self.methods[PLAIN]:
            self.methods[FOR_PREFILL] = choice
        if speculative := self.tuner.speculative():
            drafts = speculative.speculation in self.peer.menu.drafts
            self.methods["draft model" if drafts else "lookup"] = speculative


def open_rival(
    asked: Asked, setup: PeerSetup, texts: TuningTexts, progress: Progress
) -> Rival | PeerNote:
    """A peer that is not installed, or cannot get or run this model, is noted as absent."""

    def tuning_progress(stage: str, share: float) -> None:
        progress(f"Tuning {asked.name}: {stage}", share)

    try:
        peer = open_peer(asked, setup)
        folders = [setup.checkpoint(name).folder for name in (setup.target, setup.draft) if name]
        models = [(str(folder.resolve()), file_states(folder)) for folder in folders]
        limits = [os.environ.get(name) for name in ISA_LIMITS]
        subject = peer.name, peer.build, models, setup.precision, setup.threads, cpu_name(), limits
        tuner = Tuner(peer, Notebook("tuning", subject), texts, tuning_progress)
        tuner.plain(decoding)
    except EdgespecError as error:
        return PeerNote(asked.name, None, str(error), {})
    return Rival(peer, tuner, subject)


def notes(opened: Sequence[Rival | PeerNote]) -> list[PeerNote]:
    return [each if isinstance(each, PeerNote) else _note(each) for each in opened]


def _note(rival: Rival) -> PeerNote:
    peer, failed = rival.peer, dict[str, list[str]]()
    for choice, error in rival.tuner.failures.items():
        failed.setdefault(str(error), []).append(f"[{choice}]")
    remarks = [f"It could not be tried with {' or '.join(failed[why])}: {why}" for why in failed]
    settings = {name: str(choice) for name, choice in rival.methods.items()}
    return PeerNote(peer.name, peer.description, None, settings, [*peer.remarks, *remarks])
