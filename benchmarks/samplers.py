"""One sampler on one case, as a whole process: `python -m benchmarks.samplers TOOL CASE`.

Every tool fits each number of bins with four chains, and computes WAIC and the bulk ESS of the coefficients.
The peers get vectorized gathers, centered columns and a short warmup.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from benchmarks.sampler_cases import (
    CASES,
    CHAIN_COUNT,
    SMOOTH_FORMULA,
    SWEEP_FORMULA,
    Case,
    Draws,
    FitScore,
    ToolResult,
    build_columns,
    compute_min_ess,
    load_data,
    score_draws,
)
from benchmarks.timing import time_call

if TYPE_CHECKING:
    import pymc

PEER_WARMUP = 400
PEER_COEFFICIENT_PRIOR_SD = {"gaussian": 20.0, "bernoulli": 2.5}
PEER_SIGMA_PRIOR_SD = 8


def run_jaxvcm(case: Case, data: pd.DataFrame) -> ToolResult:
    import jaxvcm as vcm

    if not case.bin_counts:
        fit = vcm.Model(SMOOTH_FORMULA, data).fit(draws=case.draw_count)
        min_ess = fit.summary().filter(like=".spline", axis=0).ess_bulk.min()
        return ToolResult([FitScore(waic_deviance=0.0, min_ess=min_ess)])
    table = vcm.Model(SWEEP_FORMULA, data, family=case.family).sweep(case.bin_counts, draws=case.draw_count).summary()
    return ToolResult([FitScore(row.deviance, row.ess_min) for row in table.itertuples()])


def sample_with_nutpie(model: pymc.Model, case: Case, names: list[str]) -> Draws:
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(
        compiled, draws=case.draw_count, tune=PEER_WARMUP, chains=CHAIN_COUNT, seed=0, progress_bar=False
    )
    return {name: trace.posterior[name].to_numpy() for name in names}


def run_nutpie(case: Case, data: pd.DataFrame) -> ToolResult:
    import pymc as pm

    if not case.bin_counts:
        return run_nutpie_smooth(case, data)
    prior_sd = PEER_COEFFICIENT_PRIOR_SD[case.family]
    scores = []
    for bin_count in case.bin_counts:
        x = build_columns(data, bin_count)
        with pm.Model() as model:
            b = pm.Normal("b", 0, prior_sd, shape=2)
            level = pm.Normal("level", 0, prior_sd, shape=bin_count)
            slope = pm.Normal("slope", 0, prior_sd, shape=bin_count)
            eta = b[0] + b[1] * x["x1"] + level[x["bin_index"]] * x["x2"] + slope[x["bin_index"]] * x["slope_column"]
            if case.family == "gaussian":
                pm.Normal("y", eta, pm.HalfNormal("sigma", PEER_SIGMA_PRIOR_SD), observed=data.y)
            else:
                pm.Bernoulli("y", logit_p=eta, observed=data.y)
        draws = sample_with_nutpie(model, case, [variable.name for variable in model.free_RVs])
        scores.append(score_draws(case, data, bin_count, draws))
    return ToolResult(scores)


def run_nutpie_smooth(case: Case, data: pd.DataFrame) -> ToolResult:
    """Sample jaxvcm's adaptive model, non-centered. The time to import jaxvcm and build the design is subtracted."""
    import pymc as pm
    import pytensor.tensor as pt

    start_time = time.perf_counter()
    import jaxvcm as vcm

    design = vcm.Model(SMOOTH_FORMULA, data).design
    setup_seconds = time.perf_counter() - start_time
    design_matrix = design.build_design_matrix()
    column_prior, *term_priors = design.prior.blocks
    with pm.Model() as model:
        innovations = column_prior.loc + column_prior.scale * pm.Normal("z0", shape=len(column_prior.scale))
        coefficient_blocks = [column_prior.transform * innovations]
        for index, prior in enumerate(term_priors, 1):
            local_scales = pm.HalfCauchy(f"local{index}", 1, shape=prior.loadings.shape[1])
            global_scale = pm.HalfCauchy(f"scale{index}", float(prior.scale_model.scale_prior.scale))
            sd = prior.scale * pt.where(prior.learned, global_scale, 1) * pt.exp(prior.loadings @ pt.log(local_scales))
            innovations = prior.loc + sd * pm.Normal(f"z{index}", shape=len(prior.scale))
            coefficient_blocks.append(prior.transform @ innovations)
        b = pm.Deterministic("b", pt.concatenate(coefficient_blocks))
        term_effects = sum((b[basis.index] * basis.weight).sum(1) for basis in design_matrix.bases)
        eta = b[: len(design_matrix.columns)] @ design_matrix.columns + term_effects
        pm.Normal("y", eta, pm.HalfNormal("sigma", 2.5 * data.y.std()), observed=data.y)
    draws = sample_with_nutpie(model, case, ["b"])["b"]
    spline_maps = [entry.matrix for name, entry in design.structure.reported_maps.items() if name.endswith(".spline")]
    min_ess = min(compute_min_ess(draws @ matrix.toarray().T) for matrix in spline_maps)
    return ToolResult([FitScore(waic_deviance=0.0, min_ess=min_ess)], adjustment_seconds=-setup_seconds)


def run_numpyro(case: Case, data: pd.DataFrame) -> ToolResult:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    numpyro.set_host_device_count(CHAIN_COUNT)
    numpyro.enable_x64()

    def segment_model(x: dict[str, np.ndarray], bin_count: int) -> None:
        prior = dist.Normal(0, PEER_COEFFICIENT_PRIOR_SD[case.family])
        b = numpyro.sample("b", prior.expand([2]))
        level = numpyro.sample("level", prior.expand([bin_count]))
        slope = numpyro.sample("slope", prior.expand([bin_count]))
        eta = b[0] + b[1] * x["x1"] + level[x["bin_index"]] * x["x2"] + slope[x["bin_index"]] * x["slope_column"]
        if case.family == "gaussian":
            outcome = dist.Normal(eta, numpyro.sample("sigma", dist.HalfNormal(PEER_SIGMA_PRIOR_SD)))
        else:
            outcome = dist.Bernoulli(logits=eta)
        numpyro.sample("y", outcome, obs=data.y.to_numpy())

    chain_method = "parallel" if jax.local_device_count() >= CHAIN_COUNT else "vectorized"
    xp = np if jax.default_backend() == "cpu" else jax.numpy
    scores = []
    start_time = time.perf_counter()
    for bin_count in case.bin_counts[case.peer_stride // 2 :: case.peer_stride]:
        mcmc = MCMC(
            NUTS(segment_model),
            num_warmup=PEER_WARMUP,
            num_samples=case.draw_count,
            num_chains=CHAIN_COUNT,
            chain_method=chain_method,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), build_columns(data, bin_count), bin_count)
        scores.append(score_draws(case, data, bin_count, jax.device_get(mcmc.get_samples(group_by_chain=True)), xp))
    return ToolResult(scores, adjustment_seconds=(case.peer_stride - 1) * (time.perf_counter() - start_time))


def run_cmdstan(case: Case, data: pd.DataFrame) -> ToolResult:
    from cmdstanpy import CmdStanModel

    scores = []
    with tempfile.TemporaryDirectory() as directory:
        program = CmdStanModel(stan_file=Path(__file__).with_name("segments.stan").copy_into(directory))
        for bin_count in case.bin_counts:
            columns = build_columns(data, bin_count)
            stan_data = columns | {
                "N": len(data),
                "L": bin_count,
                "bin_index": columns["bin_index"] + 1,
                "y": data.y,
                "gaussian": int(case.family == "gaussian"),
                "prior_sd": PEER_COEFFICIENT_PRIOR_SD[case.family],
            }
            fit = program.sample(
                stan_data,
                chains=CHAIN_COUNT,
                iter_warmup=PEER_WARMUP,
                iter_sampling=case.draw_count,
                seed=1,
                show_progress=False,
            )
            draws = {
                name: values.reshape(CHAIN_COUNT, case.draw_count, *values.shape[1:])
                for name, values in fit.stan_variables().items()
            }
            scores.append(score_draws(case, data, bin_count, draws))
    return ToolResult(scores)


TOOLS = {"jaxvcm": run_jaxvcm, "nutpie": run_nutpie, "numpyro": run_numpyro, "cmdstan": run_cmdstan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--repeat", action="store_true", help="also time a second call in the same process")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    def run_tool() -> ToolResult:
        return TOOLS[options.tool](CASES[options.case], load_data(options.case))

    result = run_tool()
    deviance, ess = np.array(result.scores).T
    measurements = {
        "ess": ess.min(),
        "median_ess": np.median(ess),
        "best_waic": deviance.min(),
        "adjustment": result.adjustment_seconds,
    }
    if options.repeat:
        measurements["second_call"] = time_call(run_tool)
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
