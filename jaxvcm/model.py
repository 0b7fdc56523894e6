"""The model that users build."""

import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpyro.distributions as dist
from jax.typing import DTypeLike

from jaxvcm.core.families import FAMILIES, ResponseFamily
from jaxvcm.core.problem import Problem
from jaxvcm.design.build import build_design
from jaxvcm.design.class_predictors import get_rare_class_warnings
from jaxvcm.design.data.frames import Table, to_frame
from jaxvcm.design.description import describe_design, get_absorbed_term_warnings, get_design_warnings
from jaxvcm.design.formula.terms import find_used_columns, get_source_columns
from jaxvcm.design.priors import check_priors
from jaxvcm.design.specification import build_spec
from jaxvcm.error_models.options import build_error_options, parse_cluster
from jaxvcm.error_models.request import ErrorRequest, build_error_request
from jaxvcm.errors import DataError, check_choice, warn
from jaxvcm.fitting.config import build_sampling_config
from jaxvcm.fitting.export import build_public_problem
from jaxvcm.fitting.optimization import optimize_model
from jaxvcm.fitting.sampling import fit_model
from jaxvcm.fitting.sweep import sweep_bins
from jaxvcm.options import (
    CovarianceType,
    CriterionName,
    FamilyName,
    MissingPolicy,
    OptimizationMethod,
    SamplingMethod,
    WeightType,
)
from jaxvcm.records import FitCall
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.fit import Fit
from jaxvcm.results.sweep import Sweep
from jaxvcm.runtime.backend import Devices
from jaxvcm.runtime.threads import limit_blas_threads

if TYPE_CHECKING:
    import optax

REPEATED_SAMPLING_OPTIONS = ("method", "draws", "warmup", "chains", "seed", "target_accept", "max_tree_depth")


class Model:
    """A formula, a family and data, validated and ready to fit. Printing it shows terms, edges and priors.

    `data` is a pandas or Polars frame, or a mapping of arrays. `family` is a name or a `core.Family`. `priors` maps
    printed names to NumPyro distributions. `weights`, `offset` and `trials` name columns. `weight_type` is
    `"frequency"`, `"precision"` or `"sampling"`; it may be omitted for small whole numbers, which are frequencies.
    `missing="drop"` omits rows that lack a value in a column that the model uses.

    `dispersion` is `"auto"`, `"none"`, or terms for the log of sigma, of phi or of a count's variance multiplier,
    such as `"s(z) + x"`.
    `correlation` is `"auto"`, `"none"`, `"ar1(time)"`, `"ar1(time, groups=unit)"` or `"shared(day)"`.
    `cluster` names one or two columns of independent units. `tau` is the probability of `family="quantile"`; it
    defaults to 0.5.
    """

    def __init__(
        self,
        formula: str,
        data: Table,
        *,
        family: FamilyName | ResponseFamily = "gaussian",
        priors: Mapping[str, dist.Distribution] | None = None,
        weights: str | None = None,
        offset: str | None = None,
        trials: str | None = None,
        missing: MissingPolicy = "raise",
        weight_type: WeightType | None = None,
        dispersion: str = "auto",
        correlation: str = "auto",
        cluster: str | Sequence[str] | None = None,
        tau: float | None = None,
    ):
        if not isinstance(family, ResponseFamily):
            check_choice("family", family, FAMILIES)
            family = FAMILIES[family]
        family = family.replace_options({} if tau is None else {"tau": tau})
        if not isinstance(priors, Mapping | None):
            raise DataError(f"priors must map names to distributions, as in {{'x': Normal(0, 1)}}; got {priors!r}.")
        priors = dict(priors or {})
        roles = {"weights": weights, "offset": offset, "trials": trials}
        if weight_type is not None and weights is None:
            raise DataError(f"weight_type={weight_type!r} needs weights=, the name of the column of weights.")
        options = build_error_options(dispersion, correlation, cluster, weight_type)
        self.formula = formula
        frame = to_frame(data)
        centers_columns = "Intercept" not in priors  # a prior on the intercept applies where the columns are zero
        with limit_blas_threads():
            spec, rows, kept_mask = build_spec(
                formula,
                frame,
                family,
                roles,
                missing,
                centers_columns,
                weight_type=weight_type,
                extra_columns=options.find_columns(),
            )
            check_priors(priors, spec, family)
            self.design = build_design(spec, rows, family, priors)
            self.error_request = build_error_request(
                options, self.design, frame if kept_mask is None else frame[kept_mask]
            )
        self._kept_mask = kept_mask
        self._options: dict[str, Any] = roles | {"formula": formula, "family": family, "priors": priors}
        self._options |= {"weight_type": weight_type, "dispersion": dispersion, "correlation": correlation}
        self._options["cluster"] = options.cluster
        for message in get_absorbed_term_warnings(self.design.spec) + get_design_warnings(self.design):
            warn(message)
        for message in get_rare_class_warnings(spec, rows) if family.has_classes else ():
            warn(message)

    def __repr__(self) -> str:
        return f"{describe_design(self.design)}\nErrors: {self.error_request.options}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def fit(
        self,
        *,
        method: SamplingMethod = "nuts",
        draws: int = 1000,
        warmup: int | None = None,
        chains: int = 4,
        seed: int = 0,
        target_accept: float = 0.8,
        max_tree_depth: int = 9,
        dtype: DTypeLike | None = None,
        devices: Devices = None,
        progress: bool | None = None,
    ) -> Fit:
        """Draw from the posterior by `"nuts"`, or from its `"laplace"` approximation.

        `draws` are kept from each of `chains`. `warmup` defaults to 150, or 300 with learned scales. `target_accept`
        and `max_tree_depth` tune NUTS; a retry raises the former. `dtype` defaults to float64, or float32 on a TPU.
        `devices` shards the chains. `progress` defaults to a bar on long runs in a terminal or notebook.
        """
        config = build_sampling_config(
            method=method,
            draws=draws,
            warmup=warmup,
            chains=chains,
            seed=seed,
            target_accept=target_accept,
            max_tree_depth=max_tree_depth,
            dtype=dtype,
            devices=devices,
            progress=progress,
        )
        with limit_blas_threads():
            record = fit_model(self.design, self.error_request, config).record
        options = {name: getattr(config, name) for name in REPEATED_SAMPLING_OPTIONS} | {"progress": False}
        return Fit(replace(record, call=self._build_call("fit", options, self.error_request)))

    def sweep(
        self,
        bins: Iterable[int],
        *,
        criterion: CriterionName = "waic",
        terms: Iterable[str] | None = None,
        batch_size: int | None = None,
        method: SamplingMethod = "nuts",
        draws: int = 1000,
        warmup: int | None = None,
        chains: int = 4,
        seed: int = 0,
        target_accept: float = 0.8,
        max_tree_depth: int = 9,
        dtype: DTypeLike | None = None,
        devices: Devices = None,
        progress: bool | None = None,
    ) -> Sweep:
        """Fit every number of `bins`, and compare the fits by `criterion`.

        It sets `bins` on every numeric term, or on `terms`. Models of similar size share one compiled program; on an
        accelerator all do. `batch_size` chains run under one `vmap` on each device: by default as many as fit on an
        accelerator, and one for each core on a CPU. The other options are those of `fit`.
        """
        config = build_sampling_config(
            method=method,
            draws=draws,
            warmup=warmup,
            chains=chains,
            seed=seed,
            target_accept=target_accept,
            max_tree_depth=max_tree_depth,
            dtype=dtype,
            devices=devices,
            progress=progress,
            batch_size=batch_size,
        )
        with limit_blas_threads():
            return sweep_bins(self.design, self.error_request, bins, criterion, terms, config)

    def optimize(
        self,
        *,
        method: OptimizationMethod = "mle",
        optimizer: optax.GradientTransformation | None = None,
        cov: CovarianceType = "auto",
        cluster: str | Sequence[str] | None = None,
    ) -> Estimate:
        """Find the optimum with optax in whitened coordinates: by default L-BFGS, or a direct solve if Gaussian.

        `"mle"` penalizes only smoothed and pooled terms, `"map"` uses every prior, and `"firth"` reduces bias and
        is finite under separation. `cluster` overrides that of the model.

        `cov="auto"` follows the model's error options. `"model"` is the textbook covariance: it turns the automatic
        options and the model's clusters off. `"robust"` is HC3, or CR2 with clusters. `"HC0"`, `"HC1"` and `"CR1"`
        replicate other tools. `"error_model"` keeps the textbook coefficients, with the error model's covariance.
        """
        check_choice("cov", cov, CovarianceType)
        request = self.error_request
        if cluster is not None:
            request = request.replace_cluster(parse_cluster(cluster))
        elif cov == "model":
            request = request.replace_cluster(())
        with limit_blas_threads():
            record = optimize_model(self.design, request, method, optimizer, cov).record
        options = {"method": method, "cov": cov, "cluster": None if cluster is None else request.options.cluster}
        return Estimate(replace(record, call=self._build_call("optimize", options, request)))

    def problem(self) -> Problem:
        """The model and its data as a pytree, for the functions of `jaxvcm.core`. The error model is held fixed."""
        with limit_blas_threads():
            return build_public_problem(self.design, self.error_request.replace_cluster(()), self._kept_mask)

    def _build_call(self, method_name: str, options: dict[str, Any], request: ErrorRequest) -> FitCall:
        """Keep only the columns that the call reads, since a result is saved with them."""
        used = find_used_columns(self.formula)
        names = {name for source in self.design.spec.factors for name in get_source_columns(source)}
        names |= {*used.names, *request.options.find_columns(), *self._options["cluster"]}
        return FitCall(
            frame=request.frame[[name for name in request.frame.columns if name in names]],
            kept_mask=self._kept_mask,
            model_options=self._options,
            method_name=method_name,
            options=options,
            build_model=Model,
        )
