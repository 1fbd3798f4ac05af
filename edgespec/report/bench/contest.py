"""Every method answers each prompt in turn, so that all meet the same machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from edgespec.errors import EdgespecError
from edgespec.progress import Progress
from edgespec.report.bench import figures
from edgespec.report.bench.rivals import Rival
from edgespec.report.bench.summary import Case, Series
from edgespec.report.bench.trials import Runner
from edgespec.report.peers import Peer
from edgespec.report.peers.contract import Timing


@dataclass(frozen=True)
class Contender:
    answer: Callable[[Sequence[int], int], Timing]
    baseline: str = figures.PLAIN
    twin: str = figures.PLAIN
    peer: Peer | None = None


def contenders(runner: Runner, temperature: float, rivals: Sequence[Rival]) -> dict[str, Contender]:
    found = {
        figures.PLAIN: Contender(partial(runner.answer, speculate="off")),
        figures.DEFAULT: Contender(runner.answer),
    }
    if not runner.model.target.batch_invariant:  # where the default does not speculate
        named = "draft,suffix,recycle" if runner.model.speculation.draft else "suffix,recycle"
        found[figures.NAMED] = Contender(partial(runner.answer, speculate=named))
    if runner.model.speculation.draft:
        found[figures.NO_DRAFT] = Contender(partial(runner.answer, speculate="suffix,recycle"))
    if runner.can_trim and runner.own_head_rows:
        found[figures.WHOLE_HEAD] = Contender(partial(runner.answer, head_rows=0))
    if temperature:
        for name, speculate in ((figures.SAMPLED_PLAIN, "off"), (figures.SAMPLED, "auto")):
            answer = partial(runner.answer, speculate=speculate, temperature=temperature)
            found[name] = Contender(answer, figures.SAMPLED_PLAIN, figures.SAMPLED_PLAIN)
    for rival in rivals:
        peer, names = rival.peer, {choice: name for name, choice in rival.methods.items()}
        for choice, name in names.items():
            # Other weights give other tokens, so a twin has the same settings if any method does.
            twin = names.get(replace(choice, speculation=""), figures.PLAIN)
            found[f"{peer.name} {name}"] = Contender(
                partial(peer.answer, choice), twin=f"{peer.name} {twin}", peer=peer
            )
    return found


def interleave(
    contenders: dict[str, Contender], cases: Sequence[Case], max_tokens: int, progress: Progress
) -> dict[str, Series]:
    """A peer's method that fails is left out, with a remark: the others' answers took long."""
    series = {name: Series([], each.baseline, each.twin) for name, each in contenders.items()}
    names = list(contenders)
    for turn, case in enumerate(cases):
        first = turn % len(names)  # no method always follows the same one
        order = names[first:] + names[:first]
        for done, name in enumerate(order[::-1] if turn % 2 else order, 1):
            try:
                if name in series:
                    series[name].timings.append(contenders[name].answer(case.prompt, max_tokens))
            except EdgespecError as error:
                if not (peer := contenders[name].peer):
                    raise
                peer.remarks.append(f"{name} is left out, since on prompt {turn + 1} {error}")
                del series[name]
            progress("Decoding", (turn + done / len(names)) / len(cases))
    return {
        name: each if each.twin in series else replace(each, twin=name)
        for name, each in series.items()
    }
