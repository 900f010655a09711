"""The named rules, against values worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl
from jaxrl import rules

# The second transition terminates.
STEPS = rl.Transition(None, None, jnp.array([1.0, 2]), None, jnp.array([0.5, 0]), None, None)
NEXT_Q = rules.masked(jnp.array([[4.0, 99, 6], [7, 8, 9]]), jnp.array([[True, False, True], [True, True, True]]))


def test_targets():
    other_q = jnp.array([[1.0, 0, 0], [0, 0, 1]])
    probabilities = jnp.array([[0.25, 0, 0.75], [1, 0, 0]])
    assert rules.td_target(STEPS, jnp.array([3.0, 5])).tolist() == [2.5, 2]
    assert rules.q_learning_target(STEPS, NEXT_Q).tolist() == [4, 2]
    assert rules.double_q_learning_target(STEPS, selecting=other_q, evaluating=NEXT_Q).tolist() == [3, 2]
    assert rules.sarsa_target(STEPS, NEXT_Q, jnp.array([0, 1])).tolist() == [3, 2]
    assert rules.expected_sarsa_target(STEPS, NEXT_Q, probabilities=probabilities).tolist() == [3.75, 2]


def test_a_column_of_values_is_not_broadcast():
    with pytest.raises(AssertionError, match="different shapes"):
        rules.td_target(STEPS, jnp.ones((2, 1)))


def test_the_parts_of_ppos_objective():
    log_ratio = jnp.log(jnp.array([1.5, 0.5]))
    assert rules.clipped_surrogate(log_ratio, jnp.array([2.0, -2]), 0.2) == pytest.approx((2.4 - 1.6) / 2)
    assert rules.approximate_kl(log_ratio) == pytest.approx(-np.log(0.75) / 2)
    assert rules.standardised(jnp.array([1.0, 5])).tolist() == [-1, 1]
