import json

import numpy as np
import pytest
from test_planning import STATES, initials

import jaxrl as rl
from jaxrl.planning import hill_climbing

WORLD = rl.env("4x3", discount=0.99, start=[tuple(map(int, state[1:-1].split(","))) for state in STATES])
SLIPS = {"slip": [0.6, 0.2, 0.05]}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.slow
def test_the_reference_case(exact, monkeypatch):
    if not exact:
        monkeypatch.setattr(hill_climbing, "MAX_EVALUATIONS", 0)
    models = rl.candidates(WORLD, SLIPS)
    bayesian, robust = models.bayesian(), models.robust()
    assert (bayesian.value, initials(bayesian), bayesian.exact) == (pytest.approx(0.5178973496), "ULLLULRRR", exact)
    assert (robust.value, initials(robust), robust.exact) == (pytest.approx(0.2212944111), "ULLDULRRR", exact)
    np.testing.assert_allclose(robust.per_model.start_value, [0.2212944111, 0.6538443837, 0.5565447022])


def test_the_posterior_by_hand():
    # One move as meant and one slip.
    trials = {"episode": [0, 0, 0], "state": ["(1,1)", "(1,2)", "(1,2)"], "action": ["up", "up", None]}
    models = rl.candidates("4x3", {"slip": [0, 0.2, 0.5]}, prior=[2, 1, 3], trials=trials)
    np.testing.assert_allclose(models.weights, np.array([0, 0.8 * 0.2, 3 * 0.5 * 0.5]) / 0.91)
    with pytest.raises(rl.InputError, match="impossible in every"):
        rl.candidates("4x3", {"slip": [0]}, trials=trials)


def test_the_command(jaxrl):
    rows = json.loads(jaxrl("safe random-walk discount=0.5,1 --json"))
    assert [row["weight"] for row in rows] == [0.5, 0.5] and rows[0]["robust"]["value"] == rows[0]["robust_start_value"]
    assert "Every deterministic policy" in jaxrl("safe random-walk discount=0.5,1")


@pytest.mark.slow
def test_a_ruled_out_model_does_not_count_and_unreached_states_get_sound_actions():
    robust = rl.candidates("4x3", {"slip": [0.2, 0.9]}, prior=[1, 0]).robust()
    assert robust.value == pytest.approx(0.7453082192) and initials(robust) == "ULLLUURRR"


def test_too_many_models_are_refused():
    with pytest.raises(rl.InputError, match="1,000 × 1,024"):
        rl.candidates("sparse-grid", {"slip": np.linspace(0, 1, 1000)}).robust()
