"""The contracts are enough for memory, continuous off-policy learning and search."""

import pytest
from prototypes.recurrent_ppo import Recall, RecurrentPPO
from prototypes.sac import SAC, Reach
from prototypes.tree_search import AgainstRandom, Searcher, TicTacToe

import jaxrl as rl

pytestmark = pytest.mark.slow


def test_recurrent_ppo_recalls_the_cue():
    study = rl.sweep(RecurrentPPO, Recall, seeds=2, steps=20_000, evaluation_episodes=100)
    # Without memory the most is ½.
    assert study.data["return"].min() > 0.95 and study.data.approx_kl.max() > 0


def test_sac_goes_to_the_origin():
    study = rl.sweep(SAC, Reach, seeds=2, steps=3000, evaluation_episodes=100)
    assert study.data["return"].min() > -2


def test_self_play_with_search_beats_a_random_opponent():
    study = rl.sweep(Searcher, TicTacToe, seeds=2, steps=200_000, evaluation_env=AgainstRandom, evaluation_episodes=320)
    # Random play returns 0.297 as the first player.
    assert study.data["return"].min() > 0.85 and not study.data.diverged.any()
