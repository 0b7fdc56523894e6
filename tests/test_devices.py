import socket
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import TEXTBOOK_ERRORS, assert_same_posterior, build_model, simulate_data

import jaxvcm as vcm
from jaxvcm.inference.mcmc import driver, program
from jaxvcm.runtime.backend import Backend

FORMULA = "y ~ z + vc(x, along=z, bins=3)"


@pytest.fixture
def simulated_accelerator(monkeypatch):
    """`Backend.is_cpu` is the only test of the platform, so this selects every accelerator branch."""
    monkeypatch.setattr(Backend, "is_cpu", False)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_two_devices_agree_with_one(family):
    model = build_model(FORMULA, family)
    sharded = model.sweep([2, 3, 4], chains=3, devices=jax.devices("cpu"))
    assert_same_posterior(sharded[3].summary(), model.fit(seed=1).summary())


def test_accelerator_branches_agree_with_cpu_branches(request):
    model = build_model(FORMULA, "poisson")
    expected = model.fit(seed=1, devices=jax.devices("cpu")[:1])
    expected_elpd = expected.waic().elpd
    request.getfixturevalue("simulated_accelerator")
    actual = model.sweep([2, 3])[3]
    assert_same_posterior(actual.summary(), expected.summary())
    assert actual.waic().elpd == pytest.approx(expected_elpd, abs=0.5)


WORKER_SCRIPT = """
import sys, jax
jax.config.update("jax_platforms", "cpu")  # two processes cannot share one GPU
jax.distributed.initialize(sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
import jaxvcm as vcm
model = vcm.Model("y ~ x1 + vc(x2, along=x1)", vcm.datasets.quadratic(sigma=1))
for method in "nuts", "laplace":
    model.sweep([2, 3], method=method, devices=jax.devices())[3].summary().to_csv(f"{method}{sys.argv[2]}.csv")
"""


def test_two_processes_agree_with_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, address, rank], cwd=tmp_path) for rank in "01"]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = vcm.Model("y ~ x1 + vc(x2, along=x1, bins=3)", vcm.datasets.quadratic(sigma=1)).fit(seed=1).summary()
    for method in "nuts", "laplace":
        first, second = (pd.read_csv(tmp_path / f"{method}{rank}.csv", index_col=0) for rank in (0, 1))
        pd.testing.assert_frame_equal(first, second)
        assert_same_posterior(first, expected)


@pytest.mark.parametrize(
    ("formula", "family", "row_count", "draws"),
    [
        ("y ~ z + vc(x, along=z, bins=30)", "gaussian", 10**6, 1000),
        ("y ~ z + vc(x, along=z)", "gaussian", 10**6, 400),
        (FORMULA, "student_t", 400, 1000),
        (FORMULA, "bernoulli", 33_000, 400),  # enough rows for the windowed likelihood
        ("y ~ z + vc(x, along=z, bins=10, basis='cubic')", "poisson", 400, 1000),
    ],
)
def test_float32_agrees_with_float64(formula, family, row_count, draws):
    data = simulate_data(family, row_count)
    if family in ("gaussian", "student_t"):
        data["y"] += 1e6
    model = build_model(formula, family, data)
    fits = [
        model.fit(dtype=dtype, seed=seed, chains=2, draws=draws) for seed, dtype in enumerate(["float32", "float64"])
    ]
    actual, expected = (fit.curve("x", np.linspace(0.1, 2.9, 15)) for fit in fits)
    np.testing.assert_array_less(np.abs(actual.estimate - expected.estimate), 0.35 * expected.sd)
    np.testing.assert_allclose(actual.sd, expected.sd, rtol=0.18)
    # Scales and the outermost spline coefficients have tails too heavy for their sds to be compared.
    assert_same_posterior(*(fit.summary().filter(regex=r"^(?!.*\.(scale|spline))", axis=0) for fit in fits))


@pytest.mark.usefixtures("simulated_accelerator")
@pytest.mark.parametrize(
    ("formula", "family"),
    [(FORMULA, "gaussian"), (FORMULA, "bernoulli"), ("y ~ vc(x, along=z, basis='cubic')", "gaussian")],
)
def test_sweep_lowers_for_accelerators(formula, family, monkeypatch):
    modules = []

    def lower_program(kernel, backend, *arguments):
        function = jax.jit(lambda *arrays: program.run_chunk.__wrapped__(kernel, backend, *arrays))
        modules.extend(
            jax.export.export(function, platforms=[name])(*arguments).mlir_module() for name in ("cuda", "tpu")
        )
        raise InterruptedError

    monkeypatch.setattr(driver, "run_chunk", lower_program)
    with pytest.raises(InterruptedError):
        build_model(formula, family).sweep([2, 5], dtype="float32", batch_size=8)
    assert len(modules) == 2
    for module in modules:
        assert "stablehlo.while" in module
        assert "f64" not in module
        assert "callback" not in module


@pytest.mark.usefixtures("simulated_accelerator")
@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ConvergenceWarning")
def test_chains_share_one_copy_of_the_rows(monkeypatch):
    target_bytes = []

    def record_bytes(kernel, backend, targets, chains, start, stop):
        assert chains.position.shape[0] == 2
        target_bytes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(targets)))
        raise InterruptedError

    monkeypatch.setattr(driver, "run_chunk", record_bytes)
    for chains in 1, 16:
        with pytest.raises(InterruptedError):
            build_model(FORMULA, "bernoulli").sweep([2, 3], chains=chains)
    assert target_bytes[0] == target_bytes[1] > 2 * 400 * 8


@pytest.mark.usefixtures("simulated_accelerator")
@pytest.mark.filterwarnings("ignore::jaxvcm.errors.ConvergenceWarning")  # the runs are short
@pytest.mark.parametrize("method", ["nuts", "laplace"])
def test_transfer_count_does_not_grow_with_the_number_of_models(method, monkeypatch):
    """A sweep of 12,000 rows finds modes, subsamples, samples, checks and scores."""
    monkeypatch.setattr(driver, "SECONDS_PER_CHUNK", np.inf)
    transfers = []
    for name in "device_put", "device_get":
        transfer = getattr(jax, name)
        monkeypatch.setattr(jax, name, lambda *arguments, call=transfer: transfers.append(1) or call(*arguments))
    model = build_model(FORMULA, "poisson", simulate_data("poisson", 12_000), **TEXTBOOK_ERRORS)
    counts = []
    for bin_counts in [2, 7], range(2, 8):
        transfers.clear()
        assert model.sweep(bin_counts, method=method, chains=2, draws=200)[7].surrogate_checks[0].passed
        counts.append(len(transfers))
    assert counts[0] == counts[1] > 0


def test_only_a_small_job_with_no_chosen_device_moves_to_the_cpu():
    accelerator = ("a stand-in for a device",)
    automatic = Backend(accelerator, "float64", is_automatic=True)
    assert automatic.select_for_job(40_000).is_cpu
    assert automatic.select_for_job(10**7).devices == accelerator
    assert Backend(accelerator, "float64").select_for_job(40_000).devices == accelerator
