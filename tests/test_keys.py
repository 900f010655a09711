import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.core import keys

# From the known-answer file of Random123 (D. E. Shaw Research): counter, key, result.
KNOWN = [
    ("0 0 0 0", "0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
    ("ffffffff " * 4, "ffffffff " * 2, "5207ddc2 45165e59 4d8ee751 8c52f662"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "4dfccaba 190a87f0 c47362ba b6b5242a"),
]


@pytest.mark.parametrize("texts", KNOWN)
def test_known_answers(texts):
    counter, key, expected = ([np.uint32(int(word, 16)) for word in text.split()] for text in texts)
    np.testing.assert_array_equal(keys.philox(key, counter), expected)


def draws(seed, step):
    """Words from siblings, cousins, parents, folds, arrays and other streams of one step."""
    run = keys.run_words(jax.random.key(seed))
    key = keys.key_at(run, step, 0, 0)
    children = jax.random.split(key, 6)
    others = [
        key,
        keys.key_at(run, step, 1, 0),
        keys.key_at(run, step, 0, 1),
        *keys.key_at(run, step, 0, 0, jnp.arange(1, 6)),
        jax.random.fold_in(key, 2**31),
    ]
    singles = [*children, *jax.random.split(children[0]), *jax.random.split(children[1]), *others]
    arrays = [jax.random.bits(child, (5,)) for child in children[:2]]
    return jnp.concatenate([jnp.stack([jax.random.bits(each) for each in singles]), *arrays])


@pytest.mark.slow
def test_runs_steps_and_streams_are_independent():
    words = np.asarray(jax.jit(jax.vmap(jax.vmap(draws, (None, 0)), (0, None)))(jnp.arange(200), jnp.arange(200)))
    unit = words / 2**32
    assert stats.kstest(unit.ravel(), "uniform").pvalue > 1e-3
    # Each draw beside every other of the same step, of the next step and of the next run.
    columns = np.concatenate([unit[:-1, :-1], unit[:-1, 1:], unit[1:, :-1]], axis=-1).reshape(199**2, -1)
    for values in columns, np.floor(columns * 2**32) % 4:
        assert np.abs(np.corrcoef(values.T) - np.eye(values.shape[1])).max() < 5 / 199
    expected_collisions = words.size**2 / 2**33
    assert words.size - np.unique(words).size < 1.5 * expected_collisions


def test_a_chain_of_splits_does_not_cycle():
    def split(key, _):
        key, other = jax.random.split(key)
        return key, jax.random.normal(other)

    numbers = jax.lax.scan(split, jax.random.key(0, impl=keys.IMPL), length=50_000)[1]
    assert stats.kstest(numbers, "norm").pvalue > 1e-3
    assert np.unique(numbers).size > 49_000
