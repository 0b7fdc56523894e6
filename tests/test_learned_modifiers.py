"""`core.log_marginal_likelihood` and `core.replace_inputs`. benchmarks/gradients.py covers every family."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TEXTBOOK_ERRORS, build_model, simulate_data
from scipy import stats
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import logsumexp

from jaxvcm import Model, core
from jaxvcm.core.noise import Noise
from jaxvcm.design.data.observations import evaluate_new_data
from jaxvcm.design.encoding import encode_rows
from jaxvcm.design.input_encoder import build_input_encoder
from jaxvcm.errors import DataError, ModelWarning
from jaxvcm.linalg.products import to_dense

pytestmark = pytest.mark.usefixtures("float64")
ROW_COUNT = 400
DATA = simulate_data().assign(
    h=np.arange(ROW_COUNT) // 10, b=lambda data: data.w > 1, u=lambda data: np.exp(9 * data.o)
)
CLASS_DATA = DATA.assign(y=np.digitize(DATA.y, [0.2, 0.8]))


def build_problem(formula, family="gaussian", data=DATA, **options):
    """Return the design, and its problem with no `start`, which compiles nothing."""
    design = build_model(formula, family, data, **TEXTBOOK_ERRORS, **options).design
    return design, replace(design.build_problem(), encoder=build_input_encoder(design))


def build_prior_root(problem, params):
    """Return the mean of the coefficients, and a root of their covariance without any correlations."""
    moments = problem.prior.compute_moments(params)
    blocks = [block.transform for block in problem.prior.blocks]
    transform = block_diag(*(np.diag(block) if block.ndim == 1 else block for block in blocks))
    return transform @ moments.loc, transform * moments.sd


def test_gaussian_evidence_is_the_multivariate_normal_density():
    _, problem = build_problem("y ~ vc(x, along=z, bins=5, smooth='rw2') + (1 + x | h)")
    assert problem.prior.block_diagonal_term_count == 2
    params = {name: 0.2 + 0.1 * index for index, name in enumerate([*problem.prior.get_hyperpriors(), "sigma"])}
    time = np.arange(ROW_COUNT)
    is_first = time % 10 == 0
    sd = np.exp(DATA.o.to_numpy())
    problem = replace(problem, noise=Noise(sd, time - ~is_first, 0.6 * ~is_first))

    mean, root = build_prior_root(problem, params)
    correlation = params[problem.prior.correlated_blocks[0].site_names[0]]
    innovation_covariance = block_diag(
        np.eye(root.shape[1] - 80), np.kron([[1, correlation], [correlation, 1]], np.eye(40))
    )
    matrix = to_dense(problem.rows, len(mean))
    noise_covariance = np.outer(sd, sd) * 0.6 ** np.abs(time - time[:, None]) * (time // 10 == time[:, None] // 10)
    covariance = matrix @ root @ innovation_covariance @ root.T @ matrix.T + params["sigma"] ** 2 * noise_covariance
    expected = stats.multivariate_normal(matrix @ mean, covariance).logpdf(DATA.y)
    assert core.log_marginal_likelihood(problem, params) == pytest.approx(expected, abs=1e-7)


def test_categorical_evidence_equals_the_laplace_approximation_in_numpy():
    _, problem = build_problem("y ~ s(z, bins=3, basis='linear', smooth='rw1')", "categorical", CLASS_DATA)
    params = {"s(z).scale": 0.7}
    mean, root = build_prior_root(problem, params)

    def compute_log_probabilities(z):
        log_odds = np.pad(problem.family.log_odds_matrix @ problem.rows.matvec(mean + root @ z), ((1, 0), (0, 0)))
        return log_odds - logsumexp(log_odds, axis=0)

    def compute_loss(z):
        return z @ z / 2 - compute_log_probabilities(z)[CLASS_DATA.y, np.arange(ROW_COUNT)].sum()

    result = minimize(compute_loss, np.zeros(root.shape[1]), jac="3-point", tol=1e-8)
    probabilities = np.exp(compute_log_probabilities(result.x))[1:]
    slopes = np.tensordot(problem.family.log_odds_matrix, problem.rows.matvec(root), 1)
    mean_slopes = np.einsum("kr,kri->ri", probabilities, slopes)
    information = np.einsum("kr,kri,krj->ij", probabilities, slopes, slopes) - mean_slopes.T @ mean_slopes
    expected = -result.fun - np.linalg.slogdet(np.eye(len(information)) + information)[1] / 2
    assert core.log_marginal_likelihood(problem, params) == pytest.approx(expected, abs=1e-5)


def test_evidence_gradients_equal_finite_differences_without_concavity():
    _, problem = build_problem("y ~ z + vc(x, along=z, bins=4, basis='linear', smooth='rw1')", "student_t")
    unconstrained = core.unconstrain_hyperparameters(problem, {"x.scale": 0.3, "sigma": 0.2, "nu": 2.0})
    direction = np.random.default_rng(0).normal(size=ROW_COUNT)

    @jax.jit
    @jax.value_and_grad
    def compute_evidence(steps):
        shifted = {name: value + step for (name, value), step in zip(unconstrained.items(), steps)}
        replaced = core.replace_inputs(problem, {"z": DATA.z.to_numpy() + steps[3] * direction})
        replaced = replace(replaced, weights=1 + steps[4] * direction)
        return core.log_marginal_likelihood(replaced, core.constrain_hyperparameters(problem, shifted)[0])

    expected = [(compute_evidence(step)[0] - compute_evidence(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(compute_evidence(np.zeros(5))[1], expected, rtol=1e-5)


def test_log_prior_is_that_of_the_logarithm():
    _, problem = build_problem("y ~ x")
    params, log_prior = core.constrain_hyperparameters(problem, core.unconstrain_hyperparameters(problem, {"sigma": 2}))
    assert params == pytest.approx({"sigma": 2})
    assert log_prior == pytest.approx(stats.halfnorm(scale=2.5 * DATA.y.std(ddof=0)).logpdf(2) + np.log(2))


@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ModelWarning")
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ I(z * o) + scale(z ** 2):g + vc(x, along=z, groups=h) + vc(z, along=u) + offset(sin(z))", "gaussian"),
        (
            "y ~ vc(x, along=(z, o), bins=2) + s(u, z, basis=('linear', 'cyclic'), range=(None, (0, 3))) + offset(z)",
            "ordinal",
        ),
    ],
)
def test_replaced_rows_equal_those_of_a_prediction_with_linear_extrapolation(formula, family):
    design, problem = build_problem(formula, family, CLASS_DATA)
    new_data = DATA.assign(z=1.3 * DATA.z[::-1].to_numpy() - 0.4, o=-DATA.o, u=1.2 * DATA.u - 0.2 * DATA.u.min())
    for data in new_data, DATA:
        problem = core.replace_inputs(problem, {name: data[name] for name in "zou"})
        expected = encode_rows(design.spec, evaluate_new_data(design.spec, data), "linear")
        for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (problem.rows, expected)), strict=True):
            np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-10)


def test_replacements_accumulate_and_follow_a_subset_of_rows():
    design, problem = build_problem("y ~ I(z * o)")
    problem = core.replace_inputs(problem, {"z": DATA.x}).take(slice(50))
    actual = core.replace_inputs(problem, {"o": DATA.t[:50]}).rows.columns[1]
    column = design.spec.columns[1]
    np.testing.assert_allclose(actual * column.scale + column.center, (DATA.x * DATA.t)[:50])


def test_absorbed_effects_are_projected_out_of_replaced_columns():
    formula = "y ~ s(z, bins=2, range=(0, 3), basis='linear') + offset(z / 3) | h + c"
    new_data = DATA.assign(z=3 - DATA.z)
    actual = core.replace_inputs(build_problem(formula, weights="w")[1], {"z": new_data.z}).rows
    expected = build_problem(formula, data=new_data, weights="w")[1].rows
    np.testing.assert_allclose(actual.bases[0].weight, expected.bases[0].weight, atol=1e-9)
    np.testing.assert_allclose(actual.offset, expected.offset, atol=1e-9)


def test_problems_of_different_rows_have_one_tree_structure():
    problems = [
        build_problem("y ~ scale(o) + vc(x, along=z, bins=3)", data=simulate_data(seed=seed)) for seed in (1, 2)
    ]
    assert len({jax.tree.structure(problem) for _, problem in problems}) == 1


def test_differentiating_a_step_basis_warns():
    _, problem = build_problem("y ~ s(z, bins=3, basis='step')")
    compute_gradient = jax.grad(lambda z: jnp.sum(core.replace_inputs(problem, {"z": z}).rows.bases[0].weight))
    with pytest.warns(ModelWarning, match="zero gradient in its modifier 'z'"):
        jax.eval_shape(compute_gradient, DATA.z.to_numpy())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": DATA.y}, "'y' cannot be replaced.*problem.y"),
        ({"w": DATA.w}, "problem.weights"),
        ({"c": DATA.c}, "'c' cannot be replaced.*categorical"),
        ({"b": DATA.x}, "a column for each level"),
        ({"Z": DATA.z}, "Did you mean 'z'"),
        ({"z": DATA.z[1:]}, r"shape \(400,\); got \(399,\)"),
        ({"z": DATA.z * np.nan}, "finite numbers"),
        (DATA.z.to_numpy(), "must map names to arrays"),
    ],
)
def test_invalid_inputs_are_refused_by_name(inputs, message):
    _, problem = build_problem("y ~ z:b + (1 | c)", weights="w")
    with pytest.raises(DataError, match=message):
        core.replace_inputs(problem, inputs)


@pytest.mark.parametrize(
    ("params", "message"),
    [({"sigmas": 1.0}, "Did you mean 'sigma'"), ({}, "needs 'sigma'"), ({"sigma": np.ones(2)}, r"got \(2,\)")],
)
def test_invalid_hyperparameters_are_refused_by_name(params, message):
    with pytest.raises(DataError, match=message):
        core.log_marginal_likelihood(build_problem("y ~ x")[1], params)


def test_warped_edges_are_translated_with_the_densest_values():
    data = DATA.assign(u=DATA.u**2)
    _, problem = build_problem("y ~ vc(x, along=u, groups=h)", data=data)
    actual = core.replace_inputs(problem, {"u": data.u - 0.1})
    for actual_basis, expected_basis in zip(actual.rows.bases, problem.rows.bases, strict=True):
        np.testing.assert_allclose(actual_basis.weight, expected_basis.weight, atol=1e-6)


def test_inputs_may_include_the_dropped_rows():
    data = DATA.assign(z=DATA.z.mask(DATA.h == 3))
    with pytest.warns(ModelWarning, match="Dropped 10"):
        problem = build_model("y ~ z", "gaussian", data, missing="drop", **TEXTBOOK_ERRORS).problem()
    for z in data.z, jnp.array(data.z), data.z.dropna():
        np.testing.assert_allclose(core.replace_inputs(problem, {"z": z}).rows.columns, problem.rows.columns)
    with pytest.raises(DataError, match=r"\(390,\) or, with the dropped rows, \(400,\); got \(399,\)"):
        core.replace_inputs(problem, {"z": DATA.z[1:]})
    with pytest.raises(DataError, match=r"'sigma' with shape \(\); got \(2,\)"):
        core.mode(problem, {"sigma": np.ones(2)})


@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ModelWarning")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_automatic_error_model_of_the_first_guess_is_not_kept(family):
    rng = np.random.default_rng(0)
    time, x, z, initial_z = np.arange(ROW_COUNT), *rng.normal(size=(3, ROW_COUNT))
    z = 0.3 * z + np.sin(time / 3)
    y = z * (2 + x) + 0.1 * rng.normal(size=ROW_COUNT) if family == "gaussian" else rng.poisson(np.exp(2 + z))
    data = {"y": y, "x": x, "z": initial_z, "time": time}
    formula = "y ~ z * x + s(time, bins=3, smooth='rw2')"
    problem = Model(formula, data, family=family).problem()
    textbook = Model(formula, data, family=family, **TEXTBOOK_ERRORS).problem()
    assert problem.has_latent_effects
    assert core.replace_inputs(problem, {"z": z}, keep_error_model=True).has_latent_effects

    actual, expected = (core.replace_inputs(each, {"z": z}) for each in (problem, textbook))
    assert actual.noise is None
    assert actual.prior.sizes == expected.prior.sizes
    assert len(actual.rows.bases) == len(expected.rows.bases)
    np.testing.assert_allclose(actual.weights, 1 if family == "gaussian" else actual.weights[0])
    assert jax.eval_shape(core.log_marginal_likelihood, actual, problem.start).shape == ()


def test_bins_narrower_than_float32_resolution_give_finite_weights():
    data = DATA.assign(u=1 + np.geomspace(1e-11, 1, ROW_COUNT))
    _, problem = build_problem("y ~ s(u)", data=data)
    with jax.enable_x64(False):
        weights = core.replace_inputs(problem, {"u": data.u}).rows.bases[0].weight
    np.testing.assert_allclose(np.sum(np.asarray(weights), axis=1), 1, rtol=1e-5)
