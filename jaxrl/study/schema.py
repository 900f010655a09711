"""The names under which jaxrl's own classes and their fields are stored. They are part of the format.

A class or an attribute can be renamed or moved without breaking a saved study, by keeping its stored name here. Write
a field whose attribute has another name as `stored=attribute`. A change of structure needs a step in `migration.py`.
"""

import dataclasses
from collections.abc import Mapping

from jaxrl import agents, apprenticeship, approximators, envs
from jaxrl.agents import (
    action_values,
    active_adp,
    actor_critic,
    bayes,
    direct,
    dqn,
    fixed_policy,
    model,
    pegasus,
    ppo,
    random,
    reinforce,
    sarsa,
    td,
)
from jaxrl.apprenticeship import cloning, demonstrations, entropy, matching, rewards
from jaxrl.approximators import linear, networks, policies, tables
from jaxrl.core import mdp, protocols, spaces
from jaxrl.engine import policy
from jaxrl.envs import from_gymnax, packing, programs, rooms, shaping
from jaxrl.rules import exploration, optimiser, replay, scales, schedules


@dataclasses.dataclass(frozen=True)
class Record:
    """How one class is stored. `attributes` gives the attribute for each stored field."""

    name: str
    kind: type
    attributes: Mapping[str, str]


def _record(name: str, kind: type, fields: str = "") -> Record:
    pairs = (field.partition("=") for field in fields.split())
    return Record(name, kind, {stored: attribute or stored for stored, _, attribute in pairs})


_AGENTS = [
    _record("Direct", agents.Direct, "learning_rate policy approximator"),
    _record("ADP", agents.ADP, "policy outcomes"),
    _record("TD", agents.TD, "learning_rate trace_decay policy approximator"),
    _record("ActiveADP", agents.ActiveADP, "exploration sweeps outcomes"),
    _record("Bayes", agents.Bayes, "prior_mean prior_scale period sweeps outcomes"),
    _record("QLearning", agents.QLearning, "learning_rate exploration double approximator"),
    _record("Sarsa", agents.Sarsa, "learning_rate exploration expected double approximator"),
    _record("ActorCritic", agents.ActorCritic, "learning_rate critic_rate trace_decay critic_decay approximator"),
    _record(
        "DQN",
        agents.DQN,
        "learning_rate epsilon target_period warm_up gradient_clip capacity batch_size environments lookahead double "
        "dueling approximator",
    ),
    _record("Reinforce", agents.Reinforce, "learning_rate baseline_rate beta baseline normalise approximator"),
    _record(
        "PPO",
        agents.PPO,
        "learning_rate clip trace_decay entropy_bonus gradient_clip environments rollout epochs minibatches "
        "normalise_observations approximator",
    ),
    _record("Pegasus", agents.Pegasus, "learning_rate spread directions scenarios horizon approximator"),
    _record("Random", agents.Random),
    _record(
        "Cloning",
        apprenticeship.Cloning,
        "data demonstrations learning_rate iterations batches batch_size expert queries approximator world",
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
    _record("Optimistic", exploration.Optimistic, "optimism tries"),
    _record("Harmonic", schedules.Harmonic, "halving initial"),
    _record("Ramp", schedules.Ramp, "initial final duration"),
    _record("Table", approximators.Table),
    _record("Linear", approximators.Linear, "features weights"),
    _record("Boxes", approximators.Boxes, "cuts"),
    _record("Tiles", approximators.Tiles, "tilings tiles"),
    _record("MLP", approximators.MLP, "width depth activation rescale"),
    _record("Network", approximators.Network, "make"),
    _record("GivenPolicy", fixed_policy.FixedPolicy, "table source"),
    _record("LearnedPolicy", fixed_policy.Learned, "policy"),
    _record("Policy", policy.Policy, "agent learned observations actions"),
    _record("Uniform", random.UniformPolicy, "actions"),
    _record("Lessons", demonstrations.Demonstrations, "episode age obs action next_obs episodes"),
    _record("States", rewards.States),
    _record("Blocks", rewards.Blocks, "side"),
    _record("Quadratic", rewards.Quadratic),
    _record("Given", rewards.Given, "function"),
]
_ENVIRONMENTS = [
    _record("GridWorld", envs.GridWorld, "width height walls exits start hazards slip step_reward discount time_limit"),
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
    _record("Gymnax", from_gymnax.Gymnax, "name observation_space action_space params time_limit discount"),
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
    _record("Box", spaces.Box, "low high names usual cuts"),
    _record("SpacesOnly", spaces.SpacesOnly, "observation_space action_space time_limit"),
]
_STATES = [
    _record("DirectState", direct.State, "u draft trace"),
    _record("TDState", td.State, "u trace foreseen"),
    _record("ActiveADPState", active_adp.State, "seen utilities turn actions"),
    _record("BayesState", bayes.State, "seen sampled expected actions"),
    _record("SarsaState", sarsa.State, "q promised"),
    _record("ActorCriticState", actor_critic.State, "actor critic actor_trace critic_trace scale"),
    _record("DQNState", dqn.State, "online target replay updates since_copy actions"),
    _record("ReinforceState", reinforce.State, "actor baseline"),
    _record("PPOState", ppo.State, "actor critic seen unit updates"),
    _record("PegasusState", pegasus.State, "actor directions luck updates"),
    _record("CloningState", cloning.State, "actor draw asked iteration"),
    _record(
        "FeatureMatchingState", matching.State, "expert tried policies gaps mixture found floor converged replanned"
    ),
    _record("MaxEntropyState", entropy.State, "expert descent values actions distance converged iteration"),
    _record("Model", model.Model, "successors counts rewards discounts"),
    _record("ActionValues", action_values.ActionValues, "estimate actions copies"),
    _record("Learner", reinforce.Learner, "parameters trace gradient scale"),
    _record("Estimate", approximators.Estimate, "function counts"),
    _record("StochasticPolicy", policies.StochasticPolicy, "function log_spread=log_std actions"),
    _record("Lookup", tables.Lookup, "weights index regions"),
    _record("StateIndex", tables.StateIndex),
    _record("BoxIndex", tables.BoxIndex, "cuts"),
    _record("TileIndex", tables.TileIndex, "space extent tilings tiles"),
    _record("LinearFunction", linear.LinearFunction, "weights features"),
    _record("Coordinates", linear.Coordinates, "space"),
    _record("NetworkFunction", networks.NetworkFunction, "weights apply space rescale"),
    _record("Perceptron", networks.Perceptron, "activation"),
    _record("LinenModule", networks.LinenModule, "make inputs outputs"),
    _record("Descent", optimiser.OptimiserState, "parameters moments"),
    _record("Replay", replay.Replay, "rows written filled spaces"),
    _record("RunningScale", scales.RunningScale, "total weight"),
    _record("Moments", scales.Moments, "mean variance batches"),
    _record("Bulk", protocols.Buffer, "data"),
    _record("Spare", protocols.TrainingOnly, "data"),
]
BY_NAME = {record.name: record for record in (*_AGENTS, *_COMPONENTS, *_ENVIRONMENTS, *_STATES)}
BY_CLASS = {record.kind: record for record in BY_NAME.values()}
