"""Plans each round: which guesses the target checks, and how often the draft model runs.

Time is priced at the recent rate of tokens a second. A row or a draft pass is bought when it is
expected to gain more tokens than its time is worth, which maximises tokens over time.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from time import perf_counter

from edgespec.backends.contract import Backend, Logits
from edgespec.backends.top import top_tokens
from edgespec.runtime.speculate.acceptance import Guesser
from edgespec.runtime.speculate.budget import DraftBudget
from edgespec.runtime.speculate.costs import MAX_ROWS, Pace, PassCosts
from edgespec.runtime.speculate.drafters.contract import (
    CANDIDATES,
    MAX_BACKLOG,
    NOTED_TOKENS,
    Draft,
)
from edgespec.runtime.speculate.tree import Node, Tree, root_of

_MAX_DRAFT_ROWS = 10
_MAX_DRAFT_PASSES = 8
_FAINTEST_REACH = 0.015


class Planner:
    """One answer's speculation. What it learns lives on in the objects that it is given."""

    def __init__(
        self,
        target: Backend,
        guesser: Guesser,
        costs: PassCosts,
        draft: tuple[Draft, DraftBudget] | None,
        *,
        prompt_seconds: float,
        seconds_a_prompt_row: float,
        cancelled: Callable[[], bool],
    ) -> None:
        self.draft_passes = 0
        self._guesser, self._costs, self._draft = guesser, costs, draft
        self._seconds_a_prompt_row, self._cancelled = seconds_a_prompt_row, cancelled
        self._branches, self._most_rows = target.trees, min([MAX_ROWS, *target.row_counts[-1:]])
        # A dear row may be followed by cheap ones: the next few, or the rest of a padded pass.
        self._ahead = [
            min(max(rows + 2, costs.padded(rows + 1) - 1), self._most_rows - 1)
            for rows in range(self._most_rows)
        ]
        # Where the first guess costs a whole step, only several draft passes together repay it.
        self._least_shown = costs.padded(2) - 1
        self._pace = Pace(prompt_seconds)
        self._written = 1
        self._guessing = False

    def propose(self, history: Sequence[int], room: int) -> Tree:
        """A tree under the last token of `history`, for at most `room` more tokens."""
        self._started = perf_counter()
        root, position = root_of(history), len(history)
        self._guessing = self._costs.measured and self._pace.should_guess()
        if not self._guessing:
            return Tree([root])
        seconds = self._costs.by_rows(position)
        price = self._pace.tokens_a_second(seconds[0])
        row_price = price * self._costs.markup
        prices = [row_price * pass_seconds for pass_seconds in seconds]
        nodes, count, worth = self._best_nodes(root, position, room, prices)
        for _ in range(_MAX_DRAFT_PASSES if self._draft and room > 1 else 0):
            shown = nodes[: max(count, self._least_shown)]
            doubt = self._run_draft(history, shown, room, price, seconds)
            if not doubt or not self._draft:
                break
            nodes, count, new_worth = self._best_nodes(root, position, room, prices)
            self._draft[1].record(doubt, new_worth - worth)
            worth = new_worth
        if self._draft:
            self._draft[0].end_proposal()
        return Tree(nodes[:count])

    def learn(
        self, history: Sequence[int], tree: Tree, path: list[int], logits: Logits, seconds: float
    ) -> None:
        """The target took `seconds` to score the tree, and `history` grew by `len(path)`."""
        position, taken = len(history) - len(path), [tree.nodes[row] for row in path]
        self._costs.record(len(tree.nodes), position, seconds)
        self._written += len(path)
        if self._draft:
            self._draft[0].accept(taken)
            self._draft[0].add_to_head(history[position:])
            self._draft[1].end_round()
        for drafter in self._guesser.drafters:
            drafter.read(history, position)
        if not self._guessing:
            return
        for node, chosen in zip(taken, history[position:], strict=True):
            self._guesser.learn(node, position, chosen)
        contexts = [node.context for node in tree.nodes]
        top = top_tokens(logits, NOTED_TOKENS if self._draft else CANDIDATES)
        for drafter in self._guesser.drafters:
            drafter.observe(contexts, top)
        if self._draft:
            self._draft[0].add_to_head([token for row in top[0] for token in row])
        # Against the pass that was just timed, so that a disturbance is not blamed on guessing.
        by_rows = self._costs.by_rows(position)
        spent = by_rows[len(tree.nodes) - 1] + perf_counter() - self._started - seconds
        self._pace.record(sum(node.reach for node in tree.nodes), len(path), spent, by_rows[0])

    def _best_nodes(
        self, root: Node, position: int, room: int, prices: list[float]
    ) -> tuple[list[Node], int, float]:
        """The likeliest nodes, how many repay their rows, and their tokens less their price."""
        nodes, node, expected = [root], root, 1.0
        best_worth, best_count = expected - prices[0], 1
        waiting: list[tuple[float, int, Node, int]] = []  # (-reach, tie-break, parent, rank)
        while (rows := len(nodes)) < self._most_rows:
            ahead = self._ahead[rows]
            cheapest = min(
                prices[rows] - prices[rows - 1],
                (prices[ahead] - prices[rows - 1]) / (ahead - rows + 1),
            )
            floor = max(cheapest, _FAINTEST_REACH)
            if node.depth + 1 < room and node.reach > floor:
                if node.ranked is None:
                    self._guesser.expand(node, position)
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
        """Show the draft the nodes that it has not seen, if that pays. Returns their doubt."""
        assert self._draft
        (draft, budget), position = self._draft, len(history)
        if position > draft.backend.context:
            return 0.0
        deepest = min(room - 2, draft.backend.context - position)
        unseen = [node for node in nodes if not node.drafted and node.depth <= deepest]
        if not draft.backend.trees:
            unseen = _first_chain(unseen)
        backlog, seconds = draft.backlog(history), budget.seconds_by_rows(position, target)
        budget.note_row_costs(target)
        riding = backlog if backlog <= MAX_BACKLOG else 0
        doubt, best = 0.0, (0.0, 0, 0.0)
        for count, node in enumerate(unseen[:_MAX_DRAFT_ROWS], 1):
            doubt += node.reach * (1 - (node.ranked[0][0] if node.ranked else 0))
            best = max(
                best, (budget.gain(doubt) / price - seconds[riding + count - 1], count, doubt)
            )
        gain, count, doubt = best
        if backlog > MAX_BACKLOG:
            cost = backlog * self._seconds_a_prompt_row * draft.relative_cost
            pace, written = self._pace, self._written
            if not budget.repays_catching_up(
                cost, gain, written=written, room=room, elapsed=pace.elapsed, saved=pace.saved
            ):
                return 0.0
            started = perf_counter()
            draft.catch_up(history, self._cancelled)
            spent = perf_counter() - started
            self._started += spent  # a sunk cost, and no part of a round's
            pace.saved -= spent
        if not count or self._cancelled():
            return 0.0
        started = perf_counter()
        evidence = draft.score(history, unseen[:count])
        for node, from_draft in zip(unseen, evidence, strict=False):
            self._guesser.expand(node, position, from_draft)
        budget.costs.record(riding + count, position, perf_counter() - started)
        self.draft_passes += 1
        return doubt


def _first_chain(nodes: list[Node]) -> list[Node]:
    chain = nodes[:1]
    for node in nodes[1:]:
        if node.parent is chain[-1]:
            chain.append(node)
    return chain
