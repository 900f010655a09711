"""The names under which jaxrl's own classes and their fields are stored. They are part of the format.

A class or an attribute can be renamed or moved without breaking a saved study, by keeping its stored name here. A
change of structure needs a step in `migration.py`. Each field is written in one of these ways:

    name                 the attribute has this name too
    stored=attribute     the attribute has another name
    +name                it is left out when it has its default, so adding it changed no study's identity
    -name                it is never stored, and is read back as its default
"""

import dataclasses
from collections.abc import Mapping

from jaxrl import agents, apprenticeship, approximators, envs, games
from jaxrl.agents import (
    action_values,
    active_adp,
    actor_critic,
    alphazero,
    bayes,
    cfr,
    direct,
    dqn,
    dyna_q,
    fixed_policy,
    model,
    multi_step,
    pegasus,
    ppo,
    pqn,
    prioritised_sweeping,
    random,
    reinforce,
    sac,
    sample_model,
    samuel,
    sarsa,
    td,
    td3,
    td_gammon,
    twin_critics,
)
from jaxrl.apprenticeship import cloning, demonstrations, entropy, matching, rewards
from jaxrl.approximators import linear, networks, policies, recurrent, tables, traced
from jaxrl.core import mdp, metrics, spaces, training_only
from jaxrl.engine import batch
from jaxrl.envs import from_gymnax, from_pgx, from_playground, lane, packing, programs, rooms, shaping
from jaxrl.games import from_pgx as pgx_games
from jaxrl.games import observation_table, players
from jaxrl.games.adapter import AdaptedGame
from jaxrl.interface import adapters, changing, collection, environment, policy
from jaxrl.planning import Solution
from jaxrl.rules import exploration, optimisers, priority_queue, replay, scales, schedules, sum_tree


@dataclasses.dataclass(frozen=True)
class Record:
    """How one class is stored. `attributes` gives the attribute for each stored field."""

    name: str
    kind: type
    attributes: Mapping[str, str]
    optional: tuple[str, ...] = ()
    unstored: tuple[str, ...] = ()


def _record(name: str, kind: type, fields: str = "") -> Record:
    attributes = {}
    for field in fields.split():
        if not field.startswith("-"):
            stored, _, attribute = field.removeprefix("+").partition("=")
            attributes[stored] = attribute or stored
    optional = tuple(field[1:] for field in fields.split() if field.startswith("+"))
    unstored = tuple(field[1:] for field in fields.split() if field.startswith("-"))
    return Record(name, kind, attributes, optional, unstored)


_AGENTS = [
    _record("Direct", agents.Direct, "learning_rate policy approximator +initial_value"),
    _record("ADP", agents.ADP, "policy outcomes"),
    _record(
        "TD",
        agents.TD,
        "learning_rate trace_decay policy approximator +initial_value +lookahead +average_rate +behaviour",
    ),
    _record("ActiveADP", agents.ActiveADP, "exploration sweeps outcomes"),
    _record("Bayes", agents.Bayes, "prior_mean prior_scale period sweeps outcomes"),
    _record(
        "QLearning",
        agents.QLearning,
        "learning_rate exploration double approximator +initial_value +lookahead +trace_decay +average_rate",
    ),
    _record(
        "Sarsa",
        agents.Sarsa,
        "learning_rate exploration expected double approximator +initial_value +lookahead +trace_decay +average_rate",
    ),
    _record(
        "DynaQ",
        agents.DynaQ,
        "planning_steps learning_rate exploration bonus prioritised threshold model most_discount "
        "outcomes initial_value",
    ),
    _record(
        "ActorCritic",
        agents.ActorCritic,
        "learning_rate critic_rate trace_decay critic_decay approximator +initial_value",
    ),
    _record(
        "DQN",
        agents.DQN,
        "learning_rate epsilon target_period warm_up gradient_clip capacity batch_size environments lookahead double "
        "dueling approximator +optimiser +quantiles +prioritised +priority_exponent +importance_exponent",
    ),
    _record("Reinforce", agents.Reinforce, "learning_rate baseline_rate beta baseline normalise approximator"),
    _record(
        "PPO",
        agents.PPO,
        "learning_rate clip trace_decay entropy_bonus gradient_clip environments rollout epochs minibatches "
        "normalise_observations approximator +optimiser",
    ),
    _record(
        "PQN",
        agents.PQN,
        "learning_rate epsilon trace_decay gradient_clip environments rollout epochs minibatches "
        "approximator optimiser",
    ),
    _record(
        "SAC",
        agents.SAC,
        "learning_rate target_rate initial_temperature target_entropy warm_up gradient_clip capacity batch_size "
        "environments approximator optimiser",
    ),
    _record(
        "TD3",
        agents.TD3,
        "learning_rate target_rate exploration_noise target_noise target_noise_clip warm_up gradient_clip capacity "
        "batch_size environments policy_delay approximator optimiser",
    ),
    _record("Pegasus", agents.Pegasus, "learning_rate spread directions scenarios horizon approximator"),
    _record(
        "TDGammon",
        agents.TDGammon,
        "learning_rate trace_decay epsilon environments rollout epochs minibatches approximator optimiser game",
    ),
    _record(
        "Samuel",
        agents.Samuel,
        "learning_rate trace_decay epsilon depth environments rollout minibatches optimiser game unit",
    ),
    _record(
        "AlphaZero",
        agents.AlphaZero,
        "learning_rate trace_decay epsilon simulations search exploration_weight environments rollout minibatches "
        "batch_size capacity approximator optimiser game unit",
    ),
    _record("CFR", agents.CFR, "plus -tree"),
    _record("Random", agents.Random),
    _record(
        "Cloning",
        apprenticeship.Cloning,
        "data demonstrations learning_rate iterations batches batch_size expert queries approximator world +optimiser",
    ),
    _record(
        "FeatureMatching",
        apprenticeship.FeatureMatching,
        "data demonstrations features projection iterations tolerance most_discount learner learner_steps "
        "recorded_in world",
    ),
    _record(
        "MaxEntropy",
        apprenticeship.MaxEntropy,
        "data demonstrations features learning_rate iterations batches tolerance most_discount recorded_in world",
    ),
]
_COMPONENTS = [
    _record("Greedy", exploration.Greedy),
    _record("EpsilonGreedy", exploration.EpsilonGreedy, "epsilon"),
    _record("Glie", exploration.Glie, "patience"),
    _record("Boltzmann", exploration.Boltzmann, "temperature"),
    _record("UpperConfidenceBound", exploration.UpperConfidenceBound, "confidence"),
    _record("Optimistic", exploration.Optimistic, "optimism tries"),
    _record("Harmonic", schedules.Harmonic, "halving initial"),
    _record("Ramp", schedules.Ramp, "initial final duration"),
    _record("Exponential", schedules.Exponential, "initial final decay"),
    _record("Step", schedules.Step, "initial final after"),
    _record("OptaxSchedule", schedules.OptaxSchedule, "function +bounds"),
    _record("Optimiser", optimisers.Optimiser, "source"),
    _record("Conv", approximators.Conv, "channels depth width +layer_norm"),
    _record("GRU", approximators.GRU, "width unroll layer_norm"),
    _record("Metric", metrics.Metric, "name better over_steps over_seeds bounds"),
    _record("SingleSteps", collection.SingleSteps),
    _record("Rollouts", collection.Rollouts, "steps environments"),
    _record("Scenarios", collection.Scenarios, "steps environments scenario"),
    _record("Offline", collection.Offline),
    _record("AdaptedAgent", adapters.AdaptedAgent, "agent"),
    _record("Table", approximators.Table),
    _record("Linear", approximators.Linear, "features weights"),
    _record("Boxes", approximators.Boxes, "cuts"),
    _record("Tiles", approximators.Tiles, "tilings tiles"),
    _record("MLP", approximators.MLP, "width depth activation rescale +layer_norm +is_default"),
    _record("Network", approximators.Network, "make"),
    _record("GivenPolicy", fixed_policy.FixedPolicy, "table source"),
    _record("LearnedPolicy", fixed_policy.Learned, "policy"),
    _record("Policy", policy.Policy, "agent learned observations actions +needs_legal"),
    _record("LogPolicy", policy.LogPolicy, "agent learned observations actions +needs_legal has_rows converged passes"),
    _record("Planned", batch.Planned, "is_passive"),
    _record(
        "Solution",
        Solution,
        "values q policy converged start_value terminal settled states actions gain bias differential_q start_gain",
    ),
    _record("Uniform", random.UniformPolicy, "actions"),
    _record("Lessons", demonstrations.Demonstrations, "episode age obs action next_obs episodes"),
    _record("States", rewards.States),
    _record("Blocks", rewards.Blocks, "side"),
    _record("Quadratic", rewards.Quadratic),
    _record("Given", rewards.FeatureFunction, "function"),
]
_ENVIRONMENTS = [
    _record(
        "GridWorld",
        envs.GridWorld,
        "width height walls exits start hazards slip step_reward discount time_limit +wind +doors +phase",
    ),
    _record("Tabular", envs.Tabular, "model starts observation_space action_space start discount time_limit"),
    _record("Forest", envs.Forest, "ages fire wait_reward cut_reward discount time_limit"),
    _record(
        "CartPole",
        envs.CartPole,
        "gravity cart_mass pole_mass length force time_step position_limit angle_limit discount time_limit",
    ),
    _record(
        "Hover",
        envs.Hover,
        "mass inertia gravity thrust collective cyclic drag rotor_height gust gust_time time_step discount time_limit",
    ),
    _record("MountainCar", envs.MountainCar, "force gravity discount time_limit"),
    _record("Pendulum", envs.Pendulum, "gravity mass length time_step discount time_limit"),
    _record("TMaze", envs.TMaze, "length discount time_limit"),
    _record("Lane", envs.Lane, "camera bend gust speed discount time_limit"),
    _record("PurePursuit", lane.PurePursuit, "camera"),
    _record("MaximisationBias", envs.MaximisationBias, "actions mean noise discount"),
    _record("Bandit", envs.Bandit, "arms rewards means spread offset noise drift"),
    _record("Gymnax", from_gymnax.Gymnax, "name observation_space action_space params time_limit discount"),
    _record("Pgx", from_pgx.Pgx, "name observation_space action_space time_limit discount"),
    _record("Playground", from_playground.Playground, "name observation_space action_space time_limit discount"),
    _record("Shaped", envs.Shaped, "env potential scale"),
    _record("Potential", shaping.Potential, "table function"),
    _record("Programmed", envs.Programmed, "env program"),
    _record("Flowchart", programs.Flowchart, "choices actions tests following depth"),
    _record("InDoorway", rooms.InDoorway),
    _record("InLastRoom", rooms.InLastRoom),
    _record("HasDoor", rooms.HasDoor, "way"),
    _record("TowardsDoor", rooms.TowardsDoor, "way"),
    _record("Rewarded", rewards.Rewarded, "env features weights discount"),
    _record("MDP", mdp.MDP, "successors probabilities rewards terminated start discount scores instant depth"),
    _record("Starts", packing.Starts, "states cumulative"),
    _record("Discrete", spaces.Discrete, "size names available coordinates"),
    _record("Box", spaces.Box, "low high names usual cuts +dimensions +type_name"),
    _record("Dict", spaces.Dict, "spaces"),
    _record("AdaptedEnvironment", adapters.AdaptedEnvironment, "env"),
    _record("Changing", changing.Changing, "env"),
    _record(
        "SpacesOnly",
        environment.SpacesOnly,
        "observation_space action_space time_limit +computes_legal_actions +is_changing",
    ),
]
_GAMES = [
    _record("Contest", games.Contest, "rules opponent self_play"),
    _record("Entrant", players.Entrant, "name policy"),
    _record("TicTacToe", games.TicTacToe, "discount"),
    _record("ConnectFour", games.ConnectFour, "discount"),
    _record("Checkers", games.Checkers, "draw_after discount time_limit"),
    _record("Backgammon", games.Backgammon, "discount time_limit"),
    _record("Kuhn", games.Kuhn, "discount"),
    _record("Leduc", games.Leduc, "discount"),
    _record("PgxGame", pgx_games.PgxGame, "name time_limit discount"),
    _record("Go", pgx_games.Go, "size komi time_limit discount"),
    _record("AdaptedGame", AdaptedGame, "env"),
    _record("ObservationTable", observation_table.ObservationTable, "rows weights"),
    _record("ObservationIndex", observation_table.ObservationIndex, "hashes salt"),
]
_STATES = [
    _record("TDGammonState", td_gammon.State, "value updates"),
    _record("SamuelState", samuel.State, "optimised updates"),
    _record("AlphaZeroState", alphazero.State, "network replay updates"),
    _record("CFRState", cfr.State, "average regrets iterations"),
    _record("DirectState", direct.State, "u draft=provisional trace"),
    _record("TDState", td.State, "u trace=z foreseen=old_value +deferred +window +average_reward"),
    _record("ActiveADPState", active_adp.State, "seen=model utilities turn=next_to_back_up actions +step"),
    _record(
        "BayesState",
        bayes.State,
        "seen=model sampled=sampled_q expected=expected_q actions +squared_deviations +largest_reward",
    ),
    _record("SarsaState", sarsa.State, "q promised=next_action"),
    _record("ActorCriticState", actor_critic.State, "actor critic actor_trace critic_trace scale"),
    _record("DQNState", dqn.State, "online target replay updates since_copy actions +unit"),
    _record("ReinforceState", reinforce.State, "actor baseline"),
    _record("PPOState", ppo.State, "actor critic seen=observation_moments unit=return_scale updates"),
    _record("PQNState", pqn.State, "q updates unit actions"),
    _record("SACState", sac.State, "actor critics log_temperature replay updates actions"),
    _record("TD3State", td3.State, "actor target_actor critics replay updates actions"),
    _record("TwinCritics", twin_critics.TwinCritics, "online targets unit"),
    _record("RecurrentFunction", recurrent.RecurrentFunction, "weights apply space rescale"),
    _record("Recurrence", recurrent.Recurrence, "network outputs"),
    _record("PegasusState", pegasus.State, "actor directions luck=scenario_key updates"),
    _record("CloningState", cloning.State, "actor draw=subset_key asked=queried iteration"),
    _record(
        "FeatureMatchingState",
        matching.State,
        "expert tried=past_weights policies gaps mixture found=iteration floor=lower_bound converged replanned",
    ),
    _record("MaxEntropyState", entropy.State, "expert descent=optimised values actions distance converged iteration"),
    _record("Model", model.Model, "successors counts rewards discounts +legal"),
    _record("ActionValues", action_values.ActionValues, "estimate actions copies +recent +average_reward +step"),
    _record("Visit", multi_step.Visit, "obs output step_size"),
    _record("Window", multi_step.Window, "visits returns weights oldest size"),
    _record("Trace", multi_step.Trace, "z old_value deferred"),
    _record("Deferred", traced.Deferred, "credit scale steps"),
    _record("DynaQState", dyna_q.State, "q planner"),
    _record("Planner", dyna_q.Planner, "model samples recency sweeping"),
    _record("SampleModel", sample_model.SampleModel, "rows row_of size is_stochastic outcomes"),
    _record("Recency", dyna_q.Recency, "steps last_tried discount"),
    _record("Sweeping", prioritised_sweeping.Sweeping, "queue predecessors utilities"),
    _record("Predecessors", prioritised_sweeping.Predecessors, "following"),
    _record("PriorityQueue", priority_queue.PriorityQueue, "levels"),
    _record("Learner", reinforce.EpisodicLearner, "parameters trace gradient scale"),
    _record("Estimate", approximators.Estimate, "function counts"),
    _record("StochasticPolicy", policies.StochasticPolicy, "function log_spread=log_std actions"),
    _record("Lookup", tables.Lookup, "weights index regions"),
    _record("StateIndex", tables.StateIndex),
    _record("JointIndex", tables.JointIndex, "sizes"),
    _record("BoxIndex", tables.BoxIndex, "cuts"),
    _record("TileIndex", tables.TileIndex, "space extent tilings tiles"),
    _record("LinearFunction", linear.LinearFunction, "weights features +offset"),
    _record("Coordinates", linear.Coordinates, "space"),
    _record("NetworkFunction", networks.NetworkFunction, "weights apply space rescale"),
    _record("Perceptron", networks.Perceptron, "activation"),
    _record("LinenModule", networks.LinenModule, "make inputs=states outputs"),
    _record("Descent", optimisers.OptimiserState, "parameters moments"),
    _record("LateStartingState", optimisers.LateStartingState, "state has_started"),
    _record("Replay", replay.Replay, "rows written filled -layout +priorities"),
    _record("Priorities", replay.Priorities, "tree highest"),
    _record("SumTree", sum_tree.SumTree, "levels"),
    _record("RewardUnit", scales.RewardUnit, "chosen"),
    _record("RunningScale", scales.RunningScale, "total weight"),
    _record("Moments", scales.Moments, "mean variance batches"),
    _record("Bulk", training_only.Buffer, "data"),
    _record("Spare", training_only.TrainingOnly, "data"),
]
BY_NAME = {record.name: record for record in (*_AGENTS, *_COMPONENTS, *_ENVIRONMENTS, *_GAMES, *_STATES)}
BY_CLASS = {record.kind: record for record in BY_NAME.values()}
