"""Search spaces, study files and pictures."""

import json

import numpy as np
import pytest
from matplotlib import pyplot as plt

import jaxrl as rl
from jaxrl.cli import study_files

STUDY = """
agent = ["q-learning", "sarsa"]
env = "4x3"
seeds = 2
steps = 1e2
[fields]
env.slip = 0.1
[paired]
step_reward = [-0.1, -0.2]
discount = [0.9, 1]
[sample]
count = 2
learning_rate = {low = 0.01, high = 1, log = true}
"""


def test_a_sobol_sample_is_balanced_in_the_logarithm():
    columns = rl.sample(
        {"rate": rl.Range(1e-4, 1, log=True), "n": rl.Range(1, 4, whole=True), "kind": ["a", "b"]}, 64
    ).columns()
    assert np.histogram(np.log10(columns["rate"]), range(-4, 1))[0].tolist() == [16] * 4
    assert np.bincount(columns["n"]).tolist() == [0, 16, 16, 16, 16] and columns["kind"].count("a") == 32


@pytest.mark.slow
def test_a_study_file(jaxrl, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    rows = json.loads(jaxrl(f"sweep {tmp_path}/study.toml --seeds 3 --json"))
    assert [(row["agent"], row["discount"]) for row in rows[::2]] == [
        ("q-learning", 0.9),
        ("q-learning", 1),
        ("sarsa", 0.9),
        ("sarsa", 1),
    ]
    assert rows[0]["env.slip"] == 0.1 and rows[0]["runs"] == 3 and rows[0]["learning_rate"] != rows[1]["learning_rate"]
    clean = study_files.read(tmp_path / "study.toml")
    (tmp_path / "study.toml").write_text(
        "\ufeff" + STUDY.replace("\n", "\r\n").replace("seeds", "Seeds").replace("[fields]", "[FIELDS]")
    )
    assert study_files.read(tmp_path / "study.toml") == clean
    for old, new, message in (
        ("seeds", "seed", "Did you mean 'seeds'"),
        ("0.1\n", "0,1\n", "line 7"),
        ("count = 2", "", "count must be"),
    ):
        (tmp_path / "study.toml").write_text(STUDY.replace(old, new))
        assert message in jaxrl(f"sweep {tmp_path}/study.toml", status=2)


@pytest.mark.slow
def test_optuna_homes_in_with_one_sweep_for_each_batch(compilations, tmp_path):
    study = rl.search(
        "random", rl.env("4x3", slip=0), {"step_reward": rl.Range(-1, -0.01)}, trials=40, batch=8, seeds=2, steps=20
    )
    tried = study.table().step_reward
    assert len(study.learned) == 5 and study.data.sizes["trial"] == 40 and tried[-16:].mean() > tried[:8].mean() + 0.2
    assert compilations.count("jit(advance)") <= 1 and study.best().env.step_reward == tried.max()
    study.save(tmp_path)
    assert rl.load(tmp_path).best().settings == study.best().settings


@pytest.mark.slow
def test_pictures_show_the_numbers():
    study = rl.sweep("q-learning", "4x3", {"epsilon": [0.1, 0.5, 0.9], "slip": [0.1, 0.3]}, seeds=4, steps=3000)
    returns = study.table()["return"].to_numpy().reshape(3, 2)
    np.testing.assert_allclose(rl.plots.heatmap(study, "slip", "epsilon").images[0].get_array(), returns)
    np.testing.assert_allclose(
        rl.plots.sensitivity(study, "epsilon").lines[0].get_ydata().astype(float), returns[:, returns.argmax() % 2]
    )
    assert rl.plots.grid(rl.solve("4x3")).images[0].get_array()[0, 0] == pytest.approx(0.745308)
    true, recovered = rl.plots.rewards(rl.irl("4x3", rl.solve("4x3")).best()).axes
    assert true.images[0].get_array()[1, 3] == -1 and len(recovered.collections) == 1
    frames = len(rl.rollout("4x3", episodes=1).obs) + 1
    assert rl.plots.animate("4x3").to_jshtml().count("data:image/png") == frames
    assert (
        "0.745 ↑" in rl.solve("4x3")._repr_html_()
        and "+1" in rl.env("4x3")._repr_html_()
        and "gravity" in rl.env("hover")._repr_html_()
    )
    plt.close("all")
