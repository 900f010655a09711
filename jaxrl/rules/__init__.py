"""The pure functions that agents share, as `jaxrl.rules`. Nothing here holds an environment or plays an episode."""

from jaxrl.rules.exploration import epsilon_greedy
from jaxrl.rules.legal import greedy_action, masked
from jaxrl.rules.policy_gradient import approximate_kl, clipped_surrogate, standardised
from jaxrl.rules.returns import generalised_advantages, lambda_returns
from jaxrl.rules.sampling import shuffles
from jaxrl.rules.temporal_difference import (
    double_q_learning_target,
    expected_sarsa_target,
    expected_value,
    q_learning_target,
    sarsa_target,
    td_target,
    value_of,
)

__all__ = [
    "approximate_kl",
    "clipped_surrogate",
    "double_q_learning_target",
    "epsilon_greedy",
    "expected_sarsa_target",
    "expected_value",
    "generalised_advantages",
    "greedy_action",
    "lambda_returns",
    "masked",
    "q_learning_target",
    "sarsa_target",
    "shuffles",
    "standardised",
    "td_target",
    "value_of",
]
