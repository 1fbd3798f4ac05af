"""Plans each round: which draft tokens the target checks, and how often the draft model runs.

Time is priced at the recent rate of tokens a second. A row or a draft pass is bought when it is
expected to gain more tokens than its time is worth, which maximises tokens over time.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from edgespec.backends.contract import Backend, Scores
from edgespec.backends.top import Top, top_tokens
from edgespec.runtime.speculate.acceptance import Ranker
from edgespec.runtime.speculate.costs import MAX_ROWS, PassCosts, PassTime, Throughput
from edgespec.runtime.speculate.drafters.contract import CANDIDATES, NOTED_TOKENS, Drafter, Verdict
from edgespec.runtime.speculate.tree import Node, Tree, root_of

_MAX_DRAFT_ROWS = 10
_MAX_DRAFT_PASSES = 8
_MAX_BACKLOG = 8  # unseen tokens that may ride along with a draft pass
_FAINTEST_REACH = 0.015


class Planner:
    """One answer's speculation. What it learns lives on in the objects that it is given."""

    def __init__(
        self,
        target: Backend,
        drafters: Sequence[Drafter],
        ranker: Ranker,
        costs: PassCosts,
        clock: Callable[[], float],
        *,
        prefill_seconds: float,
        prefilled: int,
        hopeful: bool,
    ) -> None:
        self.draft_passes = 0  # of the last proposal
        self._drafters, self._ranker, self._costs, self._clock = drafters, ranker, costs, clock
        self._draft = next(((each, each.budget) for each in drafters if each.budget), None)
        self._seconds_a_prefill_row, self._hopeful = prefill_seconds / max(prefilled, 16), hopeful
        self._branches, self._most_rows = target.trees, min([MAX_ROWS, *target.row_counts[-1:]])
        # A dear row may be followed by cheap ones: the next few, or the rest of a padded pass.
        self._ahead = [max(n + 2, costs.padded(n + 1) - 1) for n in range(self._most_rows)]
        # Where the first draft token costs a whole step, only several draft passes repay it.
        self._least_shown = costs.padded(2) - 1
        self._throughput = Throughput(prefill_seconds)
        self._written, self._forgone = 1, 0.0
        self._speculating = self._draft_prefills = False

    def propose(self, history: Sequence[int], room: int, company: int, depth: int) -> Tree | None:
        """A tree under the last token of `history`, at most `depth` deep, with `room` tokens to go.

        The pass will have `company` other rows. None if the time went to the draft's prefill.
        """
        self._started, self.draft_passes = self._clock(), 0
        if self._draft and self._draft_prefills:
            self._draft[0].prefill(history)
            self._draft_prefills = self._draft[0].backlog(history) > 0
            self._throughput.saved -= self._clock() - self._started
            return None
        root, self._room, room = root_of(history), room, min(room, depth)
        has_room = self._costs.measured and company <= MAX_ROWS // 2
        self._speculating = has_room and self._throughput.should_speculate()
        if not self._speculating:
            return Tree([root])
        seconds = self._costs.by_rows(len(history))[company:]
        # Everyone in the pass waits for an extra row.
        price = self._throughput.tokens_a_second(seconds[0]) * (1 + company)
        row_price = price * self._costs.markup
        prices = [row_price * pass_seconds for pass_seconds in seconds[: self._most_rows]]
        nodes, count, worth = self._best_nodes(root, history, room, prices)
        for _ in range(_MAX_DRAFT_PASSES if self._draft and room > 1 else 0):
            shown = nodes[: max(count, self._least_shown)]
            uncertainty = self._run_draft(history, shown, room, price, seconds)
            if not uncertainty or not self._draft:
                break
            nodes, count, new_worth = self._best_nodes(root, history, room, prices)
            self._draft[1].record(uncertainty, new_worth - worth)
            worth = new_worth
        if self._draft:
            self._draft[0].end_proposal()
        return None if self._draft_prefills else Tree(nodes[:count])

    def learn(
        self, history: Sequence[int], tree: Tree, path: list[int], logits: Scores, timing: PassTime
    ) -> None:
        """The target has scored the tree, and `history` grew by `len(path)`."""
        position, taken = len(history) - len(path), [tree.nodes[row] for row in path]
        if timing.rows <= MAX_ROWS:
            self._costs.record(timing.rows, position, timing.seconds)
        self._written += len(path)
        top: Top = [], []
        if self._speculating:
            top = top_tokens(logits, NOTED_TOKENS if self._draft else CANDIDATES)
            for node, chosen in zip(taken, history[position:], strict=True):
                self._ranker.learn(node, position, chosen)
        verdict = Verdict(history, tree.nodes, taken, top)
        for drafter in self._drafters:
            drafter.observe(verdict)
        if self._draft:
            self._draft[1].end_round()
        if self._speculating and timing.rows == len(tree.nodes):
            # Against the pass just timed, so that a disturbance is not blamed on speculation.
            by_rows = self._costs.by_rows(position)
            spent = by_rows[timing.rows - 1] + self._clock() - self._started - timing.seconds
            expected = sum(node.reach for node in tree.nodes)
            self._throughput.record(expected, len(path), spent, by_rows[0])

    def _best_nodes(
        self, root: Node, history: Sequence[int], room: int, prices: list[float]
    ) -> tuple[list[Node], int, float]:
        """The likeliest nodes, how many repay their rows, and their tokens less their price."""
        nodes, node, expected = [root], root, 1.0
        best_worth, best_count = expected - prices[0], 1
        waiting: list[tuple[float, int, Node, int]] = []  # (-reach, tie-break, parent, rank)
        while (rows := len(nodes)) < len(prices):
            ahead = min(self._ahead[rows], len(prices) - 1)
            cheapest = min(
                prices[rows] - prices[rows - 1],
                (prices[ahead] - prices[rows - 1]) / (ahead - rows + 1),
            )
            floor = max(cheapest, _FAINTEST_REACH)
            if node.depth + 1 < room and node.reach > floor:
                if node.ranked is None:
                    self._ranker.expand(node, history)
                if node.ranked:
                    heappush(waiting, (-node.reach * node.ranked[0][0], 2 * rows, node, 0))
            if not waiting or -waiting[0][0] < floor:
                break
            negative_reach, _, parent, rank = heappop(waiting)
            ranked = parent.ranked or ()
            node = parent.child(ranked[rank][1])
            node.reach = -negative_reach
            if rank + 1 < len(ranked) and self._branches:
                sibling_reach = parent.reach * ranked[rank + 1][0]
                heappush(waiting, (-sibling_reach, 2 * rows + 1, parent, rank + 1))
            nodes.append(node)
            expected += node.reach
            if expected - prices[rows] > best_worth:
                best_worth, best_count = expected - prices[rows], rows + 1
        return nodes, best_count, best_worth

    def _run_draft(
        self,
        history: Sequence[int],
        nodes: list[Node],
        room: int,
        price: float,
        target: list[float],
    ) -> float:
        """Show the draft the unseen nodes, if that pays. Returns their uncertainty."""
        assert self._draft
        (draft, budget), position = self._draft, len(history)
        if position > budget.backend.context:
            return 0.0
        deepest = min(room - 2, budget.backend.context - position)
        unseen = [node for node in nodes if not node.drafted and node.depth <= deepest]
        if not budget.backend.trees:
            unseen = _first_chain(unseen)
        backlog, seconds = draft.backlog(history), budget.seconds_by_rows(position, target)
        budget.note_row_costs(target)
        riding = backlog if backlog <= _MAX_BACKLOG else 0
        uncertainty, best = 0.0, (0.0, 0, 0.0)
        for count, node in enumerate(unseen[: min(_MAX_DRAFT_ROWS, len(seconds) - riding)], 1):
            uncertainty += node.reach * (1 - (node.ranked[0][0] if node.ranked else 0))
            gain = budget.gain(uncertainty, self._hopeful) / price - seconds[riding + count - 1]
            best = max(best, (gain, count, uncertainty))
        gain, count, uncertainty = best
        if backlog > _MAX_BACKLOG:
            self._forgone += gain
            self._draft_prefills = budget.repays_prefill(
                backlog * self._seconds_a_prefill_row * budget.relative_cost,
                self._forgone,
                written=self._written,
                room=self._room,
                elapsed=self._throughput.elapsed,
                saved=self._throughput.saved,
            )
        if backlog > _MAX_BACKLOG or not count:
            return 0.0
        started = self._clock()
        for node, features in zip(unseen, draft.propose(history, unseen[:count]), strict=False):
            self._ranker.expand(node, history, features)
        budget.costs.record(riding + count, position, self._clock() - started)
        self.draft_passes += draft.passes
        return uncertainty


def _first_chain(nodes: list[Node]) -> list[Node]:
    chain = nodes[:1]
    for node in nodes[1:]:
        if node.parent is chain[-1]:
            chain.append(node)
    return chain
