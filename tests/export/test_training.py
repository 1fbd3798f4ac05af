"""The loop that training shares, on a task whose clock a test controls."""

import pytest
import torch

from edgespec.export.training.loop import train


class Line:
    """Training pulls a number towards 1, and the held-out score likes it best at `wanted`."""

    learning_rate = 0.002

    def __init__(self, wanted=1.0, stop_at=None, lessons=10**9):
        self.parameters = {"x": torch.zeros(1, requires_grad=True)}
        self.wanted, self.stop_at, self.lessons, self.now = wanted, stop_at, lessons, 0.0

    def gather(self, seconds, clock):
        self.now += seconds / 2

    def loss(self):
        self.now, self.lessons = self.now + 1, self.lessons - 1
        if self.stop_at and self.now > self.stop_at:
            raise KeyboardInterrupt
        return (self.parameters["x"] - 1).square().sum() if self.lessons >= 0 else None

    def score(self):
        self.now += 5
        return -abs(self.parameters["x"].item() - self.wanted)

    def run(self, folder, seconds=900):
        shares, state = [], folder / "work" / "state.npz"
        curve = train(self, seconds, state, shares.append, lambda *_: None, lambda: self.now)
        assert shares == sorted(shares) and shares[-1] == 1
        return curve


def test_it_keeps_to_its_time_and_learns(tmp_path):
    curve = (task := Line()).run(tmp_path)
    scores = [score for _, score in curve]
    assert 895 <= task.now <= 901
    assert len(curve) > 4 and scores == sorted(set(scores))


@pytest.mark.parametrize("wanted", [0.0, 0.25])
def test_it_ends_at_its_best_state(tmp_path, wanted):
    task = Line(wanted)
    scores = [score for _, score in task.run(tmp_path)]
    assert task.score() == max(scores) > scores[-1]


def test_it_resumes_where_it_was_saved(tmp_path):
    (tmp_path / "whole").mkdir()
    whole = Line().run(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        Line(stop_at=500).run(tmp_path)
    assert (task := Line()).run(tmp_path) == whole
    assert task.now < 450
    assert (task := Line()).run(tmp_path) == whole
    assert task.now == 0 and task.score() == whole[-1][1]


def test_it_stops_when_nothing_is_left_to_learn(tmp_path):
    assert len((task := Line(lessons=30)).run(tmp_path)) == 2
    assert task.now < 300
