"""Figures show the study's numbers, and say what they show."""

import html
import re

import numpy as np
import pytest
from made_up import made_up
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from scipy import stats
from test_tasks import BRIEF, Menu
from toys import Auditor

import jaxrl as rl
from jaxrl.study import curves, report

AGENTS = ["q-learning", "sarsa", "dyna-q"]
ENVS = ["4x3", "cliff", "windy", "maze"]


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def study_of(axes, **options):
    """And its returns, [*axis, seed]."""
    shape = [len(values) for values in axes.values()]
    returns = np.random.default_rng(0).normal(size=(*shape, 8))
    return made_up(returns.reshape(-1, 8), axes, **options), returns


def note(ax):
    return " ".join(ax.figure.get_supxlabel().split())


def legend(ax):
    return [text.get_text() for text in (ax.get_legend() or ax.figure.legends[0]).get_texts()]


def test_each_task_has_a_panel_and_each_agent_one_colour_in_every_figure():
    study, returns = study_of({"agent": AGENTS, "env": ENVS, "epsilon": [0.1, 0.2]})
    first = study.plot()
    assert [panel.get_title() for panel in first.figure.axes] == ENVS
    assert legend(first) == [f"{agent}, epsilon={epsilon}" for agent in AGENTS for epsilon in (0.1, 0.2)]
    assert note(first) == "Lines: the mean of 8 seeds. Bands: its 95% confidence interval."
    for task, panel in enumerate(first.figure.axes):
        np.testing.assert_allclose([line.get_ydata()[0] for line in panel.lines], returns[:, task].mean(axis=2).ravel())
        assert [line.get_color() for line in panel.lines] == ["C0", "C0", "C1", "C1", "C2", "C2"]
    band = first.collections[0].get_paths()[0].vertices[:, 1]
    runs = returns[0, 0, 0]
    np.testing.assert_allclose([band.min(), band.max()], stats.t.interval(0.95, 7, runs.mean(), stats.sem(runs)))

    benchmark = rl.benchmark(study, references="runs", resamples=10)
    for ax in rl.plots.sensitivity(study, "epsilon"), benchmark.plot(), benchmark.plot_profiles():
        assert [line.get_color() for line in ax.lines] == ["C0", "C1", "C2"]
    assert {line.get_color() for line in study.plot(where={"agent": "sarsa"}).lines} == {"C1"}
    assert not {line.get_color() for line in rl.plots.sensitivity(study, "agent").lines} & {"C0", "C1", "C2"}


def test_labels_name_only_what_differs():
    agents = [rl.agent("dqn", width=8, batch_size=size) for size in (4, 8)] + [rl.agent("ppo", width=8)]
    study, _ = study_of({"agent": agents, "slip": [0.1]})
    assert legend(study.plot()) == ["dqn, batch_size=4", "dqn, batch_size=8", "ppo"]


def test_what_is_left_out_or_reduced_is_said():
    study, returns = study_of({"agent": AGENTS, "slip": [0, 0.1], "epsilon": [0, 0.5, 1], "learning_rate": [0.1, 0.2]})
    means = returns.mean(axis=-1)
    first = study.plot()
    bold = [line.get_ydata()[0] for line in first.lines if line.get_alpha() is None]
    np.testing.assert_allclose(bold, means[:, 0].max(axis=(1, 2)))
    assert legend(first) == AGENTS and "each agent's best of 6 settings of epsilon, learning_rate" in note(first)

    first = rl.plots.heatmap(study, "learning_rate", "epsilon")
    np.testing.assert_allclose(first.images[0].get_array(), means[:, 0].max(axis=0))
    assert "its best agent" in note(first)
    given = rl.plots.heatmap(study, "learning_rate", "epsilon", ax=Figure().subplots())
    np.testing.assert_allclose(given.images[0].get_array(), means.max(axis=0).mean(axis=0))
    assert "the mean over slip" in " ".join(given.texts[-1].get_text().split())

    assert "The best 10 of 40 settings by final return" in note(study_of({"epsilon": np.linspace(0, 1, 40)})[0].plot())
    assert "12 of the 13 tasks" in note(study_of({"slip": np.linspace(0, 0.6, 13)})[0].plot())


def test_given_axes_take_every_task_and_a_second_study():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert study_of({"slip": [0, 0.1]})[0].plot(ax=left) is left
    study_of({"epsilon": [0.5, 1]})[0].plot(ax=left)
    assert legend(left) == ["slip=0", "slip=0.1", "epsilon=0.5", "epsilon=1"]
    assert len({line.get_color() for line in left.lines}) == 4 and len(left.texts) == 1
    assert figure.axes == [left, right] and not right.lines and not figure.texts


def test_figures_follow_the_objective():
    evaluation = np.random.default_rng(1).normal(size=(3, 8, 4))
    study, _ = study_of({"epsilon": [0.1, 0.2, 0.3]}, curves={"evaluation_return": evaluation})
    ranked = study.with_objective("area")
    np.testing.assert_allclose(ranked.plot().lines[0].get_ydata(), evaluation[0].mean(axis=0))
    along = rl.plots.sensitivity(ranked, "epsilon")
    np.testing.assert_allclose(along.lines[0].get_ydata().astype(float), evaluation.mean(axis=(1, 2)))
    assert along.get_ylabel() == "area"


def test_the_report_has_captions_settings_versions_and_aggregates():
    name = "<b>$a^$</b>"
    agents = ["q-learning", rl.agent("sarsa", epsilon=0.25)]
    axes = {"agent": agents, "force": [5, 10]}
    study, _ = study_of(axes, env="cartpole", metrics=(rl.Metric(name),), curves={name: np.ones((4, 8, 4))})
    page = report.page(study)
    assert page.count("<figcaption>") == page.count("<img") == 8 and "<b>" not in page and html.escape(name) in page
    fixed = re.search("Fixed settings(.*?)</dl>", page)[1]
    assert "exploration.epsilon=0.25" in fixed and "gravity=9.8" in fixed and "force=" not in fixed
    assert f"<dt>jaxrl</dt><dd>{rl.__version__}" in page and "optimality_gap" in page and "not complete" not in page


def test_a_page_of_several_studies_replaces_only_its_own(tmp_path):
    folders = [str(tmp_path / name) for name in ("first", "second")]
    for action, folder in enumerate(folders):
        rl.sweep(Auditor(action=action), Menu(), **BRIEF, out=folder)
    benchmark = rl.benchmark(folders, references={"Menu": (0, 1000)}, resamples=10)
    assert benchmark.table().set_index("agent").iqm.to_dict() == {"Auditor, action=0": 0, "Auditor, action=1": 0.9}
    studies = {folder: rl.load(folder) for folder in folders}
    report.write_benchmark(benchmark, studies, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("Fixed settings") == 2
    with pytest.raises(rl.InputError, match="left as it is"):
        report.write(studies[folders[0]], tmp_path / "first", tmp_path / "page.html")


def test_the_report_says_when_a_study_is_not_complete():
    page = report.page(made_up([[1, 2, 3]], finished=np.array([[True, True, False]])))
    assert "This study is not complete: 2 of its 3 runs have finished." in page


@pytest.mark.parametrize(("losses", "median"), [([1, 3], 2), ([1, 2, 4, np.inf], 3), ([1, np.inf], np.inf)])
def test_a_plotted_median_is_the_tables(losses, median):
    curve = np.array([losses], float)[..., None].repeat(4, axis=2)
    study = made_up([np.zeros(len(losses))], curves={"policy_loss": curve})
    assert curves.summarised(study, "policy_loss", np.array([0]))[0][0, -1] == median
    assert study.summary["policy_loss"][0] == median
