"""Write the format version 1 fixtures and their expected tables into this directory.

It runs on commit 39ef458, the last to write version 1, and refuses to run on a later one:

    git worktree add ../version-1 39ef458
    PYTHONPATH=../version-1 python tests/data/v1/generate_fixtures.py

The tables are computed before saving, so those of `priors.nc` reflect a prior that the file does not hold.
The tests import `compute_tables`, which uses only documented methods, and compare its output with the CSV files.
"""

from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jaxvcm as vcm

OUTPUT_DIRECTORY = Path(__file__).parent
ROW_COUNT = 150
NEW_ROW_COUNT = 6
CURVE_ROW_STRIDE = 20
SAMPLING_OPTIONS = {"chains": 2, "draws": 100}


def simulate_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(0.3, 1, row_count)
    z = rng.uniform(0, 3, row_count)
    eta = 0.2 + 0.2 * z + 0.6 * np.sin(2 * z) * x
    trials = rng.integers(1, 9, row_count)
    columns = {
        "x": x,
        "z": z,
        "day": pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(np.round(100 * z), unit="D"),
        "group": rng.choice(list("abcde"), row_count),
        "cluster": rng.integers(20, size=row_count),
        "weight": rng.integers(1, 4, row_count),
        "exposure": rng.normal(0, 0.2, row_count),
        "trials": trials,
        "y": rng.normal(eta, 0.5),
        "events": rng.poisson(np.exp(eta)),
        "successes": rng.binomial(trials, 1 / (1 + np.exp(-eta))),
    }
    return pd.DataFrame(columns)


def build_new_rows():
    """Return rows to predict, inside the range of every modifier."""
    rows = simulate_rows(ROW_COUNT, seed=1)
    return rows[rows.z.between(0.5, 2.5)].head(NEW_ROW_COUNT)


def build_results():
    data = simulate_rows(ROW_COUNT, seed=0)
    labeled_data = data.set_index([data.group + data.index.astype(str), "day"], drop=False)
    dated_model = vcm.Model("y ~ vc(x, along=day, bins=5, smooth='rw2') + vc(1, along=group)", labeled_data)
    count_model = vcm.Model("events ~ s(z, bins=4) + vc(x, along=z, bins=3)", data, family="poisson", offset="exposure")
    weighted_model = vcm.Model("y ~ group + scale(exposure) + vc(x, along=z, bins=3)", data, weights="weight")
    binomial_model = vcm.Model("successes ~ vc(x, along=z, bins=3)", data, family="binomial", trials="trials")
    prior_model = vcm.Model("y ~ vc(x, along=z, bins=3)", data, priors={"x.level": dist.Normal(3, 0.2)})
    sweep = vcm.Model("y ~ vc(x, along=z, bins=3, basis='step')", data).sweep([3, 4], chains=2, draws=200)
    return {
        "nuts": dated_model.fit(**SAMPLING_OPTIONS),
        "laplace": count_model.fit(method="laplace", **SAMPLING_OPTIONS),
        "clustered": weighted_model.optimize(cluster="cluster"),
        "robust": binomial_model.optimize(cov="robust"),
        "sweep": sweep,
        "average": sweep.average(),
        "priors": prior_model.fit(**SAMPLING_OPTIONS),
    }


def compute_tables(result):
    """Return each table of `result` by name, with its index as ordinary columns."""
    tables = {}
    if hasattr(result, "best"):
        tables["selection"] = result.summary()
        tables["weights"] = result.average().weights.to_frame()
        result = result[result.best().bins]
    new_rows = build_new_rows()
    tables["curves"] = result.curve("x").iloc[::CURVE_ROW_STRIDE]
    tables["predictions"] = pd.concat(
        {
            "mean": result.predict(new_rows),
            "observation": result.predict(new_rows, "observation"),
            "training": result.predict().head(NEW_ROW_COUNT).reset_index(drop=True),
        },
        names=["kind", "row"],
    )
    if hasattr(result, "weights"):
        tables["weights"] = result.weights.to_frame()
    else:
        tables["summary"] = result.summary()
        tables["terms"] = result.terms()
        criteria = {"waic": result.waic(), "loo": result.loo()}
        tables["criteria"] = pd.DataFrame(
            [
                {"criterion": name, "elpd": value.elpd, "se": value.se, "p_eff": value.p_eff}
                for name, value in criteria.items()
            ]
        ).set_index("criterion")
    return {name: table.reset_index() for name, table in tables.items()}


def write_fixtures():
    from jaxvcm.results.saving import FORMAT_VERSION  # only commit 39ef458 and its ancestors have this module

    assert FORMAT_VERSION == 1
    for result_name, result in build_results().items():
        result.save(OUTPUT_DIRECTORY / f"{result_name}.nc")
        for table_name, table in compute_tables(result).items():
            table.to_csv(OUTPUT_DIRECTORY / f"{result_name}_{table_name}.csv", index=False)


if __name__ == "__main__":
    write_fixtures()
