"""Each fast form of the density equals the NumPyro model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import FAMILY_NAMES, build_model, simulate_data

from jaxvcm import core
from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.inference.laplace.initialization import find_posterior_mode
from jaxvcm.inference.laplace.quadratic import condition_on_hyperparameters
from jaxvcm.inference.likelihood import WindowedLikelihood, build_likelihood
from jaxvcm.inference.padding import pad_innovations
from jaxvcm.inference.targets import select_target_type
from jaxvcm.linalg.cholesky import factorize
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import to_sparse
from jaxvcm.runtime.backend import select_backend

pytestmark = pytest.mark.usefixtures("float64")
SEGMENTS = "y ~ z + vc(x, along=z, bins=3)"
SPLINES = "y ~ vc(x, along=z, bins=5, basis='cubic')"
NON_GAUSSIAN_PRIORS = {"z": dist.StudentT(3, 0, 1), "x.level": dist.Laplace(0, 1)}


def get_cpu_backend():
    return select_backend(jax.devices("cpu")[:1])


def build_target(design, group_priors=None):
    group_priors = group_priors or [design.prior]
    problem = replace(design.build_problem(), prior=pad_innovations(design.prior, group_priors))
    state = find_posterior_mode(problem, design.gram)
    target_type = select_target_type(problem.family, problem.prior)
    return problem, state, target_type.prepare(problem, state, group_priors, get_cpu_backend()).target


def compute_reference_potential(problem, state, transform, position):
    """Return the NumPyro model's potential in (hyperparameters, noise), by a change of variables."""
    hyperparameters, log_prior_and_jacobian = transform.constrain(position[: len(transform)])
    log_prior = sum(site.log_prob(hyperparameters[name]) for name, site in transform.priors.items())
    conditional = condition_on_hyperparameters(state.quadratic, problem.prior, hyperparameters)
    moments = problem.prior.compute_moments(hyperparameters)

    def standardize(noise):
        z = (state.quadratic.expansion_point + conditional.draw(noise)[0] - moments.loc) / moments.sd
        return z if moments.is_fixed is None else jnp.where(moments.is_fixed, noise, z)

    noise = position[len(transform) :]
    z = standardize(noise)
    sites = hyperparameters | {block.innovation_site: z[span] for block, span in problem.prior.get_innovation_blocks()}
    log_jacobian = log_prior_and_jacobian - log_prior + jnp.linalg.slogdet(jax.jacfwd(standardize)(noise))[1]
    return -core.log_density(problem, sites) - log_jacobian


CASES = [(family, SEGMENTS, None) for family in FAMILY_NAMES] + [
    ("gaussian", SPLINES, None),
    ("gaussian", "y ~ vc(x, along=C(many))", None),
    ("poisson", SPLINES, None),
    ("gaussian", SEGMENTS, {"x.level": dist.Normal(0.3, 0.2)}),
    ("gaussian", SEGMENTS, NON_GAUSSIAN_PRIORS),
    ("poisson", SEGMENTS, NON_GAUSSIAN_PRIORS),
]


@pytest.mark.parametrize(("family", "formula", "priors"), CASES)
def test_target_equals_the_numpyro_model_in_value_and_gradient(family, formula, priors):
    data = simulate_data(family).assign(many=np.arange(400) % 33)
    problem, state, target = build_target(
        build_model(formula, family, data, weights="w", offset="o", priors=priors).design
    )

    def compute_potential(position):
        marginalized = position[target.dimension :]
        return target.compute_potential(position[: target.dimension]) + marginalized @ marginalized / 2

    actual = jax.jit(jax.value_and_grad(compute_potential))
    expected = jax.jit(jax.value_and_grad(lambda x: compute_reference_potential(problem, state, target.transform, x)))
    first, second = np.random.default_rng(0).normal(size=(2, len(target.transform) + len(state.moments.loc)))
    expected_change = float(expected(first)[0] - expected(second)[0])
    assert actual(first)[0] - actual(second)[0] == pytest.approx(expected_change, abs=1e-6)
    np.testing.assert_allclose(actual(first)[1], expected(first)[1], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*not identified")
@pytest.mark.parametrize(
    ("family", "basis"), [("gaussian", "segments"), ("bernoulli", "segments"), ("bernoulli", "step")]
)
def test_padded_target_equals_unpadded(family, basis):
    small, large = (
        build_model(f"y ~ vc(x, along=z, bins={bins}, basis='{basis}')", family).design
        for bins in (2, 40 if family == "gaussian" else 6)
    )
    unpadded = build_target(small)[2]
    padded = build_target(small, [small.prior, large.prior])[2]
    starts = [span.start for span in get_block_slices(large.prior.innovation_sizes)]
    index = np.concatenate([start + np.arange(size) for start, size in zip(starts, small.prior.innovation_sizes)])
    index = index[: unpadded.dimension]
    position = np.random.default_rng(0).normal(size=padded.dimension)
    expected = position.copy()  # the padding is standard normal
    expected[index] = jax.jit(jax.grad(unpadded.compute_potential))(position[index])
    np.testing.assert_allclose(jax.jit(jax.grad(padded.compute_potential))(position), expected, atol=1e-7)


def test_windowed_likelihood_equals_the_numpyro_model_to_second_order():
    data = simulate_data("negative_binomial", 40_001)
    problem = build_model(SEGMENTS, "negative_binomial", data, weights="w", offset="o").design.build_problem()
    likelihood = build_likelihood(problem.data, get_cpu_backend())
    assert isinstance(likelihood, WindowedLikelihood)

    def compute_actual(point):
        return likelihood.log_prob(point[1:], {"alpha": point[0]})

    def compute_expected(point):
        eta = problem.rows.compute_predictor(point[1:])
        return problem.weights @ problem.family.log_prob(problem.y, eta, 1.0, {"alpha": point[0]})

    likelihood = jax.tree.map(jnp.asarray, likelihood)
    point = np.random.default_rng(0).uniform(0.1, 0.3, 1 + sum(problem.prior.sizes))
    for transform in (lambda function: function), jax.grad, jax.hessian:
        actual, expected = (jax.jit(transform(function))(point) for function in (compute_actual, compute_expected))
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-6)


def test_block_arrow_gram_and_solves_equal_dense_ones():
    data = simulate_data().assign(many=np.arange(400) % 40)
    formula = "y ~ vc(x, along=C(many)) + vc(o, along=z, basis='cyclic', bins=3, range=(0, 3)) + s(g)"
    design = build_model(formula, data=data, weights="w").design
    size = design.spec.coefficient_count
    matrix = to_sparse(design.build_design_matrix(), size).toarray()
    expected = matrix.T * data.w.to_numpy() @ matrix
    assert design.spec.block_diagonal_term_count == 2
    np.testing.assert_allclose(design.gram.matvec(np.eye(size)), expected, atol=1e-9)
    factor = factorize(design.gram, np.ones(size))
    np.testing.assert_allclose(factor.solve(np.eye(size)), np.linalg.inv(expected + np.eye(size)), atol=1e-9)
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(expected + np.eye(size))[1])


def test_gram_accepts_any_basis_indices():
    rng = np.random.default_rng(0)
    corner = 4 * rng.integers(3, size=(500, 1)) + rng.integers(3, size=(500, 1))
    bilinear = core.Basis(2 + corner + [0, 1, 4, 5], rng.uniform(size=(500, 4)))
    arbitrary = core.Basis(18 + rng.integers(7, size=(500, 3)), rng.normal(size=(500, 3)))
    rows = DesignMatrix(rng.normal(size=(2, 500)), (bilinear, arbitrary), 0.0)
    matrix = np.zeros((500, 25))
    matrix[:, :2] = rows.columns.T
    for basis in rows.bases:
        np.add.at(matrix, (np.arange(500)[:, None], basis.index), basis.weight)
    weights = rng.uniform(size=500)
    np.testing.assert_allclose(
        compute_gram(rows, weights, [2, 16, 7], 0).dense, matrix.T * weights @ matrix, atol=1e-10
    )


def test_non_gaussian_prior_matches_quadrature():
    data = simulate_data(row_count=12)
    priors = {"x": dist.Exponential(3.0), "sigma": dist.Uniform(0.3, 2.0)}
    summary = build_model("y ~ 0 + x", data=data, priors=priors).fit().summary()
    slope, sigma = np.meshgrid(np.linspace(0.001, 3, 600), np.linspace(0.3, 2, 300))
    rss = ((data.y.to_numpy() - slope[..., None] * data.x.to_numpy()) ** 2).sum(-1)
    density = np.exp(-3 * slope - rss / (2 * sigma**2)) / sigma**12
    for name, grid in ("x", slope), ("sigma", sigma):
        row = summary.loc[name]
        assert row["mean"] == pytest.approx(np.average(grid, weights=density), abs=4 * row.sd / row.ess_bulk**0.5)
