"""The kernels for rollouts and perceptrons: interpreted and lowered anywhere, and run where there is a GPU."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import CARD, HAS_GPU, needs_gpu, needs_kernels
from test_conformance import batch_of

import jaxrl as rl
from jaxrl.core.distributions import Gaussian
from jaxrl.engine import backends
from jaxrl.kernels import descents, parts, perceptrons, xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.rules.optimisers import GradientStep, Optimiser, OptimiserState

pytestmark = needs_kernels


@pytest.fixture
def kernels(monkeypatch):
    if HAS_GPU and CARD.has_wgmma:
        return
    if jax.__version_info__ < (0, 12):
        pytest.skip("Pallas interprets products from registers from jax 0.12")
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
    from jax.experimental.pallas import mosaic_gpu as plgpu

    real = plgpu.kernel

    def interpreted(body, **options):
        return real(body, **options, interpret=InterpretGPUParams())

    monkeypatch.setattr(plgpu, "kernel", interpreted)


def random_layers(rng, inputs, outputs):
    return [
        (jnp.array(rng.normal(size=(m, n)) / m**0.5), jnp.array(rng.normal(size=n) / 4))
        for m, n in itertools.pairwise([inputs, 64, 64, outputs])
    ]


def with_rounded_operands(layers, x):
    def rounded(array):
        return array + jax.lax.stop_gradient(array.astype(jnp.bfloat16).astype(array.dtype) - array)

    (weights, biases), *later = layers
    x = rounded(x) @ rounded(weights) + rounded(biases)[None]
    for weights, biases in later:
        biases = biases if weights is later[-1][0] else rounded(biases)
        x = rounded(jax.nn.relu(x)) @ rounded(weights) + biases[None]
    return x


@pytest.mark.parametrize(("activation", "rows", "inputs", "outputs"), [("tanh", 128, 4, 2), ("relu", 200, 15, 16)])
@pytest.mark.parametrize("wanted", [0, (0, 1)], ids=["weights", "inputs too"])
def test_values_and_gradients_match_float32(kernels, activation, rows, inputs, outputs, wanted):
    from jaxrl.kernels import perceptron_kernels

    rng = np.random.default_rng(0)
    layers = random_layers(rng, inputs, outputs)
    x = jnp.array(rng.normal(size=(rows, inputs)))

    def loss(layers, x):
        result = perceptrons.perceptron(activation, layers, x)
        return jnp.mean((result - 1) ** 2), result

    with jax.default_matmul_precision("highest"):
        expected = jax.grad(loss, wanted, has_aux=True)(layers, x)
    with parts.replacing({perceptrons.perceptron: perceptron_kernels.perceptron}) as used:
        actual = jax.grad(loss, wanted, has_aux=True)(layers, x)
    assert used
    if wanted and activation == "relu":
        # Rounding switches a few units off or on. A weight's gradient averages that over the rows, and a row's own does
        # not, so it is held, more tightly, to plain JAX with the same rounding.
        with jax.default_matmul_precision("highest"):
            slope = jax.grad(lambda x: jnp.mean((with_rounded_operands(layers, x) - 1) ** 2))(x)
        assert np.linalg.norm(actual[0][1] - slope) < 0.01 * np.linalg.norm(slope)
        expected = (expected[0][0], slope), expected[1]
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(first - second) < 0.03 * np.linalg.norm(second)


def gaussian_objective(activation, weight):
    """A likelihood, with a standard deviation for each output as extra parameters, and one entry picked by an index."""

    def predict(parameters, minibatch):
        means = perceptrons.perceptron(activation, parameters["layers"], minibatch["x"])
        return jax.vmap(lambda mean: Gaussian(mean, parameters["log_std"]))(means)

    def loss(prediction, sample):
        picked = jnp.where(sample["counts"], prediction.mode[sample["index"]], 0)
        return weight * picked**2 - prediction.log_probability(sample["y"]), {"entropy": prediction.entropy}

    return descents.Objective(predict, loss)


def descent_problem(seed, inputs, outputs, steps, rows):
    rng = np.random.default_rng(seed)
    parameters = {"layers": random_layers(rng, inputs, outputs), "log_std": jnp.array(rng.normal(size=outputs) / 4)}
    minibatches = {
        "x": jnp.array(rng.normal(size=(steps, rows, inputs))),
        "y": jnp.array(1 + rng.normal(size=(steps, rows, outputs))),
        "index": jnp.array(rng.integers(outputs, size=(steps, rows))),
        "counts": jnp.array(rng.random((steps, rows)) < 0.5),
    }
    return parameters, minibatches


def descents_of_runs(activation, optimiser, in_kernel):
    from jaxrl.kernels import descent_kernel

    def of_run(parameters, minibatches, rate, max_norm, only_if):
        step = GradientStep(rate, Optimiser(optimiser), max_norm, only_if)
        state = OptimiserState.start(parameters, step.optimiser)
        objective = gaussian_objective(activation, 100 * rate)
        # So that the moments are not all alike.
        with jax.default_matmul_precision("highest"):
            state = state.descend(
                objective, jax.tree.map(jnp.flip, minibatches), GradientStep(rate, step.optimiser)
            ).state
        with parts.replacing({descents.descend: descent_kernel.descend} if in_kernel else {}) as used:
            result = state.descend(objective, minibatches, step)
        assert bool(used) == in_kernel
        return jax.tree.map(jnp.subtract, result.state, state), result.metrics, result.squared_norms

    return jax.jit(jax.vmap(of_run))


def three_runs(*sizes):
    """One as usual, one whose gradients are clipped, and one that takes no step."""
    problems = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(descent_problem(seed, *sizes) for seed in range(3)))
    return *problems, jnp.array([0.002, 0.003, 0.001]), jnp.array([100, 0.5, 100]), jnp.array([True, True, False])


@pytest.mark.parametrize(
    ("activation", "optimiser", "sizes", "tolerance"),
    [
        ("tanh", "sgd", (4, 2, 3, 128), 0.02),
        ("tanh", "adam", (11, 5, 2, 70), 0.06),
        ("relu", "adagrad", (3, 1, 1, 9), 0.06),
    ],
)
def test_gradient_steps_in_a_kernel_match_float32(kernels, activation, optimiser, sizes, tolerance):
    with jax.default_matmul_precision("highest"):
        expected = descents_of_runs(activation, optimiser, False)(*three_runs(*sizes))
    actual = descents_of_runs(activation, optimiser, True)(*three_runs(*sizes))
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        for run in range(3):
            assert np.linalg.norm(first[run] - second[run]) <= tolerance * np.linalg.norm(second[run])


@pytest.mark.parametrize(
    ("name", "fields", "env"),
    [
        ("ppo", {"rollout": 2, "epochs": 2, "minibatches": 1}, "hover"),
        ("dqn", {"batch_size": 16, "warm_up": 10, "capacity": 40, "dueling": True}, "4x3"),
    ],
)
def test_agents_learn_in_the_descent_kernel_what_they_do_without_it(kernels, name, fields, env):
    setups, first = batch_of(rl.agent(name, optimiser="sgd", **fields), rl.env(env), 2)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(backends.advancing(xla.repeat))(setups, first, 2)
    actual = in_parts()(setups, first, 2)
    states = first.learned, expected.learned, actual.learned
    for before, second, third in zip(*map(jax.tree.leaves, states), strict=True):
        change = np.linalg.norm(np.subtract(second, before, dtype=float))
        assert np.linalg.norm(np.subtract(third, second, dtype=float)) <= 0.1 * change + 1e-6
    curves, expected_curves = (carry.tally.report(setups.tree.metrics)[0] for carry in (actual, expected))
    for metric in setups.tree.metrics:
        # A divergence near 0 is mostly rounding.
        np.testing.assert_allclose(curves[metric.name], expected_curves[metric.name], rtol=0.05, atol=1e-4)


@pytest.mark.parametrize(
    ("predict", "cause"),
    [
        (lambda network, scale, x: network(scale * x), "inputs depend on the parameters"),
        (lambda network, scale, x: network(x) * network(x), "exactly one perceptron"),
        (lambda network, scale, x: network(x) + network.args[1][0][1].sum(), "reads a perceptron's weights"),
        (lambda network, scale, x: jnp.sin(network(x)), "'(cos|sin)'"),
    ],
)
def test_the_descent_kernel_refuses_objectives_that_it_would_get_wrong(predict, cause):
    from jaxrl.kernels import descent_kernel

    def predictions(parameters, minibatch):
        network = functools.partial(perceptrons.perceptron, "tanh", parameters["layers"])
        return predict(network, parameters["log_std"][0], minibatch["x"])

    objective = descents.Objective(predictions, lambda prediction, sample: (prediction.sum(), {}))
    parameters, minibatches = descent_problem(0, 3, 1, 1, 8)
    moments = OptimiserState.start(parameters).moments.data
    with pytest.raises(Unsupported, match=cause):
        jax.eval_shape(
            functools.partial(descent_kernel.descend, objective, GradientStep(0.1)), parameters, moments, minibatches
        )


def test_the_inputs_gradient_lowers():
    from jaxrl.kernels import perceptron_kernels

    layers = [(jnp.ones((m, n)), jnp.ones(n)) for m, n in itertools.pairwise([3, 64, 64, 1])]
    slope = jax.grad(lambda x: perceptron_kernels.perceptron("relu", layers, x).sum())
    lowered = jax.jit(jax.vmap(slope)).trace(jnp.ones((2, 256, 3))).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 1


@pytest.mark.parametrize(("capability", "kernels"), [(8.0, 1), (8.9, 1), (9.0, 5), (10.0, 1), (12.0, 1)])
def test_only_hopper_is_offered_the_tensor_core_kernels(capability, kernels):
    _, best_for_parts, *_ = backends.gpu_ways(CARD._replace(capability=capability))
    traced = jax.jit(backends.advancing(best_for_parts.repeat)).trace(
        *batch_of(rl.agent("ppo"), rl.env("cartpole"), 3), 1
    )
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels


def in_parts(name="repeat_in_parts"):
    from jaxrl.kernels import gpu

    return jax.jit(backends.advancing(functools.partial(getattr(gpu, name), CARD)))


@pytest.mark.parametrize(("name", "kernels"), [("ppo", 5), ("dqn", 3)])
def test_default_agents_lower_with_the_kernels(name, kernels):
    traced = in_parts().trace(*batch_of(rl.agent(name), rl.env("cartpole"), 3), 1)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernels"), [("sac", 11), ("td3", 9)])
def test_continuous_control_lowers_with_the_kernels(name, kernels):
    traced = in_parts().trace(*batch_of(rl.agent(name), rl.env("pendulum"), 3), 1)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels


@pytest.mark.parametrize("agent", [rl.agent("dqn", width=32), rl.agent("ppo", approximator="gru")], ids=["dqn", "gru"])
def test_a_step_with_no_part_for_a_kernel_is_refused(agent):
    with pytest.raises(Unsupported, match="no rollout or network"):
        in_parts().trace(*batch_of(agent, rl.env("cartpole"), 3), 1)


@pytest.mark.parametrize(
    ("fields", "env"),
    [
        ({"width": 64, "environments": 3}, "cartpole"),
        ({"width": 32, "depth": 3, "activation": "swish", "normalise_observations": True}, "hover"),
        ({"width": 96, "depth": 1, "activation": "relu"}, "4x3"),
        ({"approximator": "table"}, "4x3"),
    ],
)
def test_a_rollout_in_a_kernel_agrees_with_vmap(fields, env, monkeypatch):
    if not HAS_GPU:
        import emulator

        emulator.install(monkeypatch)
    arguments = *batch_of(rl.agent("ppo", rollout=4, epochs=1, minibatches=1, **fields), rl.env(env), 5), 3
    with jax.default_matmul_precision("highest"):
        actual = in_parts("repeat_with_rollouts")(*arguments)
        expected = jax.jit(backends.advancing(xla.repeat))(*arguments)
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_learning_curves_match_the_float32_path(name):
    sweep = functools.partial(rl.sweep, name, "cartpole", seeds=512, steps=102_400, reports=10)
    fused, plain = (sweep(backend=backend).data.online_return for backend in ("fused", "xla"))
    error = np.hypot(fused.std("seed"), plain.std("seed")) / 512**0.5
    assert np.all(np.abs(fused.mean("seed") - plain.mean("seed")) < 4 * error + 1)


def test_this_jax_knows_the_gpus_options():
    from jaxrl.kernels import gpu

    assert jax.jit(jnp.negative).lower(1.0).compile(gpu.OPTIONS)(1.0) == -1
