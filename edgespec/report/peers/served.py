"""llama.cpp and ik_llama.cpp as peers, each through the user's own `llama-server` program."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgespec.cache import file_states
from edgespec.report.peers.asked import IK_LLAMA, LLAMA, Asked
from edgespec.report.peers.contract import Choice, Menu, PeerAbsent, PeerSetup, Timing
from edgespec.report.peers.gguf_files import KINDS, gguf_file
from edgespec.report.peers.llama import LlamaPeer
from edgespec.report.peers.server import serving

_ATTENTION = ("-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0")
_SPARE_TOKENS = 128  # in its context, for the warm-up and for a draft past the answer's end


@dataclass(frozen=True)
class Dialect:
    """A program's flags. Weights and drafts begin with the kind of their file."""

    always: str
    weights: Mapping[str, Sequence[str]]  # by precision
    drafts: Sequence[str]
    lookups: Sequence[str]
    draft_threads: Sequence[str]  # words, with {0} for the count
    telling: Sequence[str] = ()  # these make it log what it was built for


# Three or seven draft tokens make a batch of 4 or 8, which the repacked kernels take whole.
_SIMPLE = "--spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}".format
_IK_SIZES = "--spec-ngram-size-n {0} --spec-ngram-size-m {1} --draft-max {1}".format
DIALECTS = {
    LLAMA: Dialect(
        always="--device none --fit off --no-webui --offline --ctx-checkpoints 0",
        weights=KINDS,
        drafts=(
            "Q8_0 --spec-type draft-simple --spec-draft-n-max 3",
            "Q4_0 --spec-type draft-simple --spec-draft-n-max 3",
            "Q8_0 --spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
            f"Q8_0 --spec-type ngram-simple,draft-simple --spec-draft-n-max 3 {_SIMPLE(3, 7)}",
        ),
        lookups=(
            f"--spec-type ngram-simple {_SIMPLE(2, 3)}",
            f"--spec-type ngram-simple {_SIMPLE(3, 7)}",
            "--spec-type ngram-cache",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 3 "
            "--spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3",
        ),
        draft_threads=("-td", "{0}", "-tbd", "{0}", "--device-draft", "none"),
        telling=("-lv", "4"),
    ),
    IK_LLAMA: Dialect(
        always="-ngl 0 --webui none --ctx-checkpoints 0",
        weights={
            precision: [
                f"{kind}{repacked}"
                for kind in (*kinds, *["IQ4_XS"] * (precision == "int4"))
                for repacked in (" -rtr", "")
            ]
            for precision, kinds in KINDS.items()
        },
        drafts=(
            "Q8_0 --draft-max 3 --draft-p-min 0",
            "Q4_0 --draft-max 3 --draft-p-min 0",
            "Q8_0 --draft-max 7 --draft-p-min 0.6",
            f"Q8_0 --draft-p-min 0 --spec-type ngram-simple {_IK_SIZES(3, 3)}",
        ),
        lookups=(
            f"--spec-type ngram-simple {_IK_SIZES(2, 3)}",
            f"--spec-type ngram-simple {_IK_SIZES(3, 7)}",
            "--spec-type ngram-cache --draft-max 3",
            "--spec-type ngram-mod --spec-ngram-size-n 3 --draft-max 3",
        ),
        draft_threads=("--draft-params", "-t {0} -tb {0} -ngl 0 -rtr"),  # it ignores -td
    ),
}


class ServedPeer:
    """Each answer has a server of its own, since some drafters never forget what they have seen.

    So no server holds memory or spins while another engine is measured.
    """

    def __init__(self, asked: Asked, program: Path, setup: PeerSetup) -> None:
        self.name, self._program, self._setup = asked.name, program, setup
        self._dialect = dialect = DIALECTS[asked.name]
        self.description = self._version = f"llama-server {asked.version}"
        libraries = [state for state in file_states(program.parent) if "ggml" in state[0]]
        self.build = f"{program} {asked.version} {file_states(program)} {libraries}"
        self.remarks: list[str] = []
        drafts = [f"draft {each}" for each in dialect.drafts if setup.draft]
        self.menu = Menu(dialect.weights[setup.precision], _ATTENTION, drafts, dialect.lookups)
        self._files: dict[tuple[str, str], Path] = {}
        self._library: LlamaPeer | None = None  # a server offers no single passes
        if self.name == LLAMA:
            with contextlib.suppress(PeerAbsent):
                self._library = LlamaPeer(setup)

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        setup = self._setup
        room = setup.answer_room(prompt, max_tokens)
        kind, *flags = f"{choice.weights} {self._dialect.always} {choice.attention}".split()
        command = [str(self._program), *flags, *self._speculation_flags(choice.speculation)]
        if self.description == self._version:
            command += self._dialect.telling
        context = len(prompt) + room + _SPARE_TOKENS
        with serving(command, self._file(setup.target, kind), setup.threads, context) as server:
            if features := server.features():
                self.description = f"{self._version}, built for {features}"
            server.warm_up()
            return server.answer(prompt, room, None if stops else setup.stop_tokens)

    def pass_seconds(self, rows: int, context_tokens: int) -> float | None:
        if self._library is None:
            return None
        if (remark := f"Single passes are from {self._library.description}.") not in self.remarks:
            self.remarks.append(remark)
        return self._library.pass_seconds(rows, context_tokens)

    def unload(self) -> None:
        if self._library:
            self._library.unload()

    def _speculation_flags(self, speculation: str) -> list[str]:
        if not (self._setup.draft and speculation in self.menu.drafts):
            return speculation.split()
        _, kind, *flags = speculation.split()
        threads = (word.format(self._setup.threads) for word in self._dialect.draft_threads)
        return ["-md", str(self._file(self._setup.draft, kind)), *flags, *threads]

    def _file(self, source: str, kind: str) -> Path:
        if (source, kind) not in self._files:
            checkpoint = self._setup.checkpoint(source)
            self._files[source, kind] = gguf_file(checkpoint, kind, self._setup, self._program)
        return self._files[source, kind]
