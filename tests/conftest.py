import os

os.environ["MPLBACKEND"] = "agg"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # pytest-xdist workers share one GPU

import jax
import pandas as pd
import pytest
from helpers import DATA_DIRECTORY
from hypothesis import settings
from matplotlib import pyplot

import jaxvcm as vcm

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices()[0])  # else small fits would leave an accelerator untested
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Share a persistent compilation cache between workers and runs, since compilation dominates the run time."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    return pd.read_csv(DATA_DIRECTORY / "quadratic.csv")


@pytest.fixture(scope="session")
def reference_model(reference):
    return vcm.Model("y ~ x1 + vc(x2, along=x1, bins=5, range=(0, 5))", reference)


@pytest.fixture(scope="session")
def reference_sweep(reference_model):
    return reference_model.sweep([*range(1, 21), 100], draws=1500)
