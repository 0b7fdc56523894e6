"""The behavior of NumPyro and XLA that `inference/mcmc/nuts.py` and `runtime/xla.py` rely on."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.hmc_util import HMCAdaptState

import jaxvcm
from jaxvcm.core.arrays import pytree
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.mcmc.kernel import ChainState, TuningConfig
from jaxvcm.inference.mcmc.nuts import RESONANT_STEP_SIZES, NUTSKernel, avoid_resonant_step_size
from jaxvcm.runtime import xla
from jaxvcm.runtime.precision import cast_floats

pytestmark = pytest.mark.usefixtures("float64")


@pytree
class StandardNormalTarget:
    transform: object
    dimension = 3

    def compute_potential(self, position):
        return position @ position / 2


@pytest.mark.parametrize(
    ("pattern", "module"),
    [(r"numpyro\.infer\.hmc|ParamInfo|adapt_state", "nuts.py"), (r"xla_metadata|xla_cpu|compiler_options", "xla.py")],
)
def test_internals_are_confined_to_one_module(pattern, module):
    paths = Path(jaxvcm.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))] == [module]


def test_numpyro_state_has_the_expected_fields():
    assert " ".join(HMCState._fields) == (
        "i z z_grad potential_energy energy r trajectory_length num_steps accept_prob mean_accept_prob diverging "
        "adapt_state rng_key"
    )
    assert " ".join(HMCAdaptState._fields) == (
        "step_size inverse_mass_matrix mass_matrix_sqrt mass_matrix_sqrt_inv ss_state mm_state window_idx rng_key"
    )


def test_first_transition_evaluates_the_initial_position():
    kernel = NUTSKernel(warmup=10, adapts_mass=False, max_tree_depth=6, prng_implementation="threefry2x32")
    target = StandardNormalTarget(build_transform({}, {}))
    position = np.array([0.5, -1.0, 2.0])
    chain = cast_floats(ChainState(0, position, np.ones(2, np.uint32), TuningConfig(0.8, 4.0, 1), None), "float64")
    chain = chain._replace(kernel_state=kernel.init(target, chain, "float64"))
    chain, stats = jax.jit(kernel.step)(target, chain)
    np.testing.assert_allclose(chain.position, position, atol=1e-8)
    np.testing.assert_allclose(chain.kernel_state.gradient, position, atol=1e-8)
    assert chain.kernel_state.potential == pytest.approx(position @ position / 2)
    assert kernel.has_started(stats)
    assert 0.1 < chain.kernel_state.adaptation.step_size < 10


def test_resonant_step_sizes_are_costly_and_avoided():
    initialize, transition = hmc(lambda position: position @ position / 2)

    @jax.jit
    def count_steps(step_size):
        def take_step(state, _):
            state = transition(state)
            return state, state.num_steps

        state = initialize(
            jax.random.normal(jax.random.key(1), (100,)), 0, adapt_step_size=False, rng_key=jax.random.key(0)
        )
        state = state._replace(adapt_state=state.adapt_state._replace(step_size=step_size))
        return jax.lax.scan(take_step, state, length=200)[1].mean()

    for lower, upper in RESONANT_STEP_SIZES:
        step_sizes = jnp.linspace(lower, upper, 12)[1:-1]
        assert avoid_resonant_step_size(step_sizes).tolist() == [lower for _ in step_sizes]
        assert max(map(count_steps, step_sizes)) > 1.5 * count_steps(jnp.asarray(lower))


def compile_for_cpu(function, **options):
    argument = jax.device_put(np.ones(4), jax.devices("cpu")[0])
    return jax.jit(function, **options).lower(argument).compile()


def test_compiler_options_exist_for_this_jax_version():
    options = xla.get_compiler_options()
    assert options, "Measure CPU_COMPILER_OPTIONS on this JAX version, and add it."
    compile_for_cpu(jnp.sin, compiler_options=options)
    with pytest.raises(Exception, match="not_an_option"):
        compile_for_cpu(jnp.sin, compiler_options={"not_an_option": "1"})


def test_single_kernel_call_survives_compilation():
    def run_loop(vector):
        def update(_, carry):
            return jnp.sin(jnp.outer(carry, jnp.arange(20_000.0))).sum(axis=1)

        return jax.lax.fori_loop(0, vector[0].astype(int), update, vector)

    assert "xla_cpu_small_call" not in compile_for_cpu(run_loop).as_text()
    text = compile_for_cpu(lambda vector: xla.call_as_single_kernel(run_loop, vector)).as_text()
    assert re.search(r" call\(.*xla_cpu_small_call", text)
