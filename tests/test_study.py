import jax
import numpy as np
import pytest

import jaxrl as rl


@pytest.fixture(scope="module")
def study():
    return rl.sweep("q-learning", "4x3", {"learning_rate": [0.02, 0.1], "slip": [0.0, 0.1, 0.2]}, seeds=8, steps=5000)


@pytest.mark.slow
def test_the_table_summarises_the_data(study):
    table, data = study.table(), study.data
    assert data.online_return.dims == ("learning_rate", "slip", "seed", "step") and data.step[-1] == 5000
    assert len(table) == 6
    assert table[table.best].set_index("slip")["return"].to_dict() == table.groupby("slip")["return"].max().to_dict()
    row, runs = table.iloc[5], data.sel(learning_rate=0.1, slip=0.2)
    assert (row.learning_rate, row.slip, row.runs) == (0.1, 0.2, 8)
    assert row.policy_loss == runs.policy_loss.isel(step=-1).median()
    assert row["return"] == pytest.approx(runs["return"].mean())


def test_any_runs_policy_acts(study):
    best, run = study.best(), study.run(learning_rate=0.1, slip=0.2, seed=3)
    assert best.score == pytest.approx(0.84) and run.env.slip == 0.2
    np.testing.assert_array_equal(run.policy(np.arange(11)), run.state.estimate.function.weights.argmax(axis=1))
    assert run.policy("(3,3)") == run.policy(9, jax.random.key(0)) == 3
    with pytest.raises(rl.InputError, match="from 0 to 10"):
        run.policy(11)


def test_the_plot_has_a_panel_for_each_task_and_a_line_for_each_configuration(study):
    panels = study.plot().figure.axes
    assert [panel.get_title() for panel in panels] == ["slip=0", "slip=0.1", "slip=0.2"]
    lines = [line for panel in panels for line in panel.get_lines()]
    assert len(lines) == 6
    np.testing.assert_allclose(lines[0].get_ydata(), study.data.online_return[0, 0].mean("seed"), rtol=1e-5)


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({"discount": [0.9, 1.5]}, {}, "discount must be a number from 0 to 1, not 1.5"),
        ({"learning_rate": float("nan")}, {}, "learning_rate must be a number of 0 or more, not nan"),
        ({"learning_rate": -0.1}, {}, "learning_rate must be"),
        ({"learnig_rate": 0.1}, {}, "Did you mean 'learning_rate'"),
        ({"time_limit": 2.5}, {}, "whole number"),
        ({"slip": []}, {}, "no values"),
        ({"slip": 0.1, "env.slip": 0.2}, {}, "both set env.slip"),
        ({"halving": 5, "learning_rate": 0.1}, {}, "would undo"),
        ({"approximator": "tabel"}, {}, "Did you mean 'table'"),
        ({"slip": range(2000), "epsilon": range(2000)}, {}, "1,000,000 configurations"),
        ({}, {"seeds": 0}, "seeds must be"),
        ({}, {"seeds": [1, 1]}, "different whole numbers"),
        ({}, {"steps": None}, "steps or episodes"),
        ({}, {"backend": "fuse"}, "Did you mean 'fused'"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(axes, options, message, compilations):
    with pytest.raises(rl.InputError, match=message):
        rl.sweep("q-learning", "4x3", axes, **{"seeds": 3, "steps": 10} | options)
    assert not compilations


def test_constructors_check_and_reach_components():
    assert rl.agents.QLearning(epsilon=0.05).exploration.epsilon == 0.05
    with pytest.raises(rl.InputError, match="Did you mean 'epsilon'"):
        rl.agents.QLearning(epsilom=0.05)
    with pytest.raises(rl.InputError, match="epsilon must be"):
        rl.agents.QLearning(epsilon=2)
