import numpy as np
import pytest
from helpers import KEY
from matplotlib.figure import Figure

import proxjax as pj
from proxjax import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_risk_draws_the_median_and_the_range(ax):
    def history(level):
        return pj.History(np.arange(3), *[None] * 4, {"weighted": np.full(3, level)})

    plot.risk([history(1.0), history(2.0), history(9.0)], ax)
    assert ax.lines[0].get_ydata().tolist() == [2, 2, 2]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {1, 9}
    with pytest.raises(ValueError, match="one number"):
        plot.risk(history(1.0)._replace(record={"mean": np.ones((3, 2))}), ax)


def test_the_boundary_is_where_the_estimate_is_zero(ax):
    state = pj.init(KEY, [[1.0, -0.5, 1, 0]])  # tanh(x_1 - 0.5)
    plot.decision_boundary(state, [[0, 0], [1, 1]], ["left", "right"], ax=ax)
    np.testing.assert_allclose(ax.collections[1].get_paths()[0].vertices[:, 0], 0.5, atol=1e-3)
    with pytest.raises(ValueError, match="2 column"):
        plot.decision_boundary(state, np.zeros((2, 3)), [0, 1], ax=ax)


def test_the_curve_and_the_cloud_show_the_weights(ax):
    state = pj.init(KEY, [[1.0, 0, 1], [-1, 0, 1]], [3, 1])
    _, weighted, unweighted = plot.fitted_curve(state, [-1, 1], [0, 0], ax=ax).lines
    np.testing.assert_allclose(weighted.get_ydata(), np.tanh(weighted.get_xdata()) / 2, atol=1e-6)
    np.testing.assert_allclose(unweighted.get_ydata(), 0, atol=1e-6)
    heavy, light = plot.cloud(state, ax=ax).collections[0].get_sizes()
    assert heavy == pytest.approx(3 * light)


def test_the_heat_map_puts_each_lane_in_its_cell(ax):
    grid = pj.grid(beta=[2, 1], step_size=[10, 20, 30])
    cells = plot.heat_map(grid, grid.beta + grid.step_size, ax=ax).images[0].get_array()
    assert cells.tolist() == [[11, 12], [21, 22], [31, 32]]


def test_risk_keeps_runs_of_other_lengths(ax):
    def history(steps, values):
        return pj.History(np.array(steps), np.array(values), None, None, None, None)

    runs = [history([1, 2, 3], [1.0, 1, 1]), history([2, 4, 6], [3.0, 5, 7])]
    (line,) = plot.risk([*runs, history([0], [np.nan])], ax).lines
    np.testing.assert_array_equal(line.get_xdata(), [1, 2, 3, 4, 6])
    np.testing.assert_array_equal(line.get_ydata(), [1, 2, 2.5, 5, 7])


def test_risk_draws_labelled_groups_apart_and_names_the_record(ax):
    def history(level):
        return pj.History(np.arange(3), *[None] * 4, {"order": np.full(3, level)})

    plot.risk({"annealed": [history(1.0), history(3.0)], "constant": history(7.0)}, ax)
    drawn = {line.get_label(): line.get_ydata()[0] for line in ax.lines}
    assert (drawn, ax.get_ylabel()) == ({"annealed": 2, "constant": 7}, "order")


def test_density_in_one_dimension_and_two(ax):
    particles = np.random.default_rng(0).uniform(0, 1, (200, 2))
    (line,) = plot.density(pj.init(KEY, particles[:, :1], domain=pj.Box(0, 1)), ax).lines
    assert line.get_xdata()[[0, -1]].tolist() == [0, 1]
    assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(1, abs=0.01)
    assert 1 <= plot.density(pj.init(KEY, particles), ax).collections[0].levels[-1] < 3
    with pytest.raises(ValueError, match="1 or 2 dimensions"):
        plot.density(pj.init(KEY, np.ones((4, 3))), ax)
