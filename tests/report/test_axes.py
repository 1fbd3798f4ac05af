import pytest

from edgespec.report.render.axes import linear_axis, log_axis


@pytest.mark.parametrize("values", [[1], [0.3, 0.3], [0.91, 1], [2, 57], [1e-4, 0.02], [3, 4e6]])
def test_every_axis_spans_its_values_with_a_few_distinct_ticks(values):
    for axis in (
        linear_axis("", values),
        linear_axis("", values, from_zero=False),
        log_axis("", values),
    ):
        assert 2 <= len(set(map(axis.write, axis.ticks))) == len(axis.ticks) <= 9
        assert all(-1e-9 <= axis.share(value) <= 1 + 1e-9 for value in values)


def test_counts_get_whole_ticks():
    assert linear_axis("", [1, 2], least_step=1).ticks == [0, 1, 2]
