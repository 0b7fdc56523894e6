"""scikit-learn estimators. They need the extra `jaxvcm[sklearn]`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jaxvcm.core.families import FAMILIES, ResponseFamily
from jaxvcm.design.data.frames import Table, to_frame
from jaxvcm.design.formula.terms import get_right_hand_side
from jaxvcm.errors import DataError, check_choice
from jaxvcm.model import Model
from jaxvcm.options import (
    Extrapolation,
    FamilyName,
    GroupPolicy,
    OptimizationMethod,
    SamplingMethod,
    WeightType,
    get_choices,
)
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.fit import Fit

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
    from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("jaxvcm.sklearn needs scikit-learn. Install it with: pip install scikit-learn") from error

__all__ = ["VCMClassifier", "VCMRegressor"]

MAX_SEED = 2**31


class _VCMEstimator(BaseEstimator):
    """What both estimators share. Each subclass lists its parameters, as scikit-learn requires."""

    formula: str
    method: OptimizationMethod | SamplingMethod
    priors: Mapping[str, dist.Distribution] | None
    weight_type: WeightType | None
    correlation: str
    cluster: str | Sequence[str] | None
    extrapolate: Extrapolation
    groups: GroupPolicy
    fit_options: Mapping[str, Any] | None
    random_state: int | np.random.RandomState | None
    result_: Estimate | Fit

    def _read_features(self, X: Table | ArrayLike, reset: bool) -> pd.DataFrame:
        """A frame keeps its names and types. The columns of an array are named x0, x1 and so on."""
        if isinstance(X, Mapping) and not sparse.issparse(X):
            X = to_frame(X)
        column_names = getattr(X, "columns", [None])
        if all(isinstance(name, str) for name in column_names):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = to_frame(X).reset_index(drop=True)  # type: ignore[arg-type]
            if reset or hasattr(self, "feature_names_in_"):
                return frame
        else:
            frame = pd.DataFrame(validate_data(self, X, reset=reset, dtype=float, ensure_min_samples=1 + reset))
        default_names = [f"x{index}" for index in range(frame.shape[1])]
        return frame.set_axis(getattr(self, "feature_names_in_", default_names), axis=1)

    def _read_outcome(self, y: ArrayLike | None, dtype: type | None) -> np.ndarray:
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)

    def _fit_model(
        self, frame: pd.DataFrame, y: np.ndarray, sample_weight: ArrayLike | None, **model_options: Any
    ) -> None:
        check_choice("method", self.method, get_choices(OptimizationMethod) + get_choices(SamplingMethod))
        check_choice("extrapolate", self.extrapolate, Extrapolation)
        check_choice("groups", self.groups, GroupPolicy)
        check_consistent_length(frame, y)
        outcome_name = _find_unused_name("y", frame)
        frame = frame.assign(**{outcome_name: y})
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
            if weights.shape != y.shape:
                raise DataError(f"sample_weight has shape {weights.shape}. Give one weight for each of {len(y)} rows.")
            if is_classifier(self) and len(np.unique(y[weights != 0])) == 1:
                raise DataError("Only one class has a positive sample_weight. Give weight to rows of two classes.")
            weights_name = _find_unused_name("sample_weight", frame)
            frame[weights_name] = weights
            model_options |= {"weights": weights_name, "weight_type": self.weight_type}
        model = Model(
            f"{outcome_name} ~ {get_right_hand_side(self.formula, 'y of fit')}",
            frame,
            priors=self.priors,
            correlation=self.correlation,
            cluster=self.cluster,
            **model_options,
        )
        options: dict[str, Any] = {"method": self.method, **(self.fit_options or {})}
        if self.method in get_choices(SamplingMethod):
            seed = int(check_random_state(self.random_state).randint(MAX_SEED))
            options = {"seed": seed, "progress": False} | options
            self.result_ = model.fit(**options)
        else:
            self.result_ = model.optimize(**options)

    def _predict_mean(self, X: Table | ArrayLike) -> np.ndarray:
        check_is_fitted(self, "result_")
        frame = self._read_features(X, reset=False)
        with warnings.catch_warnings():  # held-out groups are what cross-validation by group is for
            warnings.filterwarnings("ignore", r".*groups that were not fitted.*new draws")
            prediction = self.result_.predict(frame, extrapolate=self.extrapolate, groups=self.groups)
        return prediction["estimate"].to_numpy(copy=True)


class VCMRegressor(RegressorMixin, _VCMEstimator):
    """A scikit-learn regressor, whose `predict` returns the mean of the outcome.

    - `formula` (str): a right-hand side, such as `"~ vc(x, along=z)"`. An array's columns are `x0`, `x1` and so on.
    - `method`: `"mle"`, `"map"` or `"firth"` for `Model.optimize`, or `"nuts"` or `"laplace"` for `Model.fit`.
    - `fit_options` (mapping): further arguments of that method, such as `{"draws": 500}`.
    - `extrapolate` and `groups`: as in `Fit.predict`. By default a curve is constant beyond its fitted range.
    - `random_state`: seeds the sampler. `weight_type` says what `sample_weight` means.

    The other parameters are those of `Model`. After `fit`, `result_` is the `Estimate` or `Fit`.
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        family: FamilyName | ResponseFamily = "gaussian",
        tau: float | None = None,
        method: OptimizationMethod | SamplingMethod = "mle",
        priors: Mapping[str, dist.Distribution] | None = None,
        offset: str | None = None,
        weight_type: WeightType | None = None,
        dispersion: str = "auto",
        correlation: str = "auto",
        cluster: str | Sequence[str] | None = None,
        extrapolate: Extrapolation = "constant",
        groups: GroupPolicy = "include",
        fit_options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ):
        self.formula = formula
        self.family = family
        self.tau = tau
        self.method = method
        self.priors = priors
        self.offset = offset
        self.weight_type = weight_type
        self.dispersion = dispersion
        self.correlation = correlation
        self.cluster = cluster
        self.extrapolate = extrapolate
        self.groups = groups
        self.fit_options = fit_options
        self.random_state = random_state

    def fit(self, X: Table | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model to the columns of `X` and the outcome `y`, and return the estimator."""
        family = FAMILIES.get(self.family) if isinstance(self.family, str) else self.family
        if getattr(family, "uses_trials", False):
            raise DataError(
                "family='binomial' predicts a probability, not y. Use VCMClassifier, with a row for the successes and "
                "one for the failures, and their counts as sample_weight."
            )
        if getattr(family, "has_classes", False):
            raise DataError(f"family={self.family!r} predicts a probability for each class, not y. Use VCMClassifier.")
        frame = self._read_features(X, reset=True)
        outcome = self._read_outcome(y, float)
        self._fit_model(
            frame,
            outcome,
            sample_weight,
            family=self.family,
            offset=self.offset,
            dispersion=self.dispersion,
            tau=self.tau,
        )
        return self

    def predict(self, X: Table | ArrayLike) -> np.ndarray:
        """Return the mean of the outcome, or its quantile under `family="quantile"`, of shape `(rows,)`."""
        return self._predict_mean(X)


class VCMClassifier(ClassifierMixin, _VCMEstimator):
    """A scikit-learn classifier: the Bernoulli family for two classes, and the categorical family for more.

    Its parameters are as in `VCMRegressor`. The default `method="map"` is finite even in a fold whose classes are
    separated. `classes_` has the labels.
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        method: OptimizationMethod | SamplingMethod = "map",
        priors: Mapping[str, dist.Distribution] | None = None,
        weight_type: WeightType | None = None,
        correlation: str = "auto",
        cluster: str | Sequence[str] | None = None,
        extrapolate: Extrapolation = "constant",
        groups: GroupPolicy = "include",
        fit_options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ):
        self.formula = formula
        self.method = method
        self.priors = priors
        self.weight_type = weight_type
        self.correlation = correlation
        self.cluster = cluster
        self.extrapolate = extrapolate
        self.groups = groups
        self.fit_options = fit_options
        self.random_state = random_state

    def fit(self, X: Table | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model to the columns of `X` and the labels `y`, and return the estimator."""
        frame = self._read_features(X, reset=True)
        labels = self._read_outcome(y, None)
        check_classification_targets(labels)
        classes, outcome = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise DataError("y has 1 class, so there is nothing to classify. Give rows of at least two.")
        self._fit_model(frame, outcome, sample_weight, family="bernoulli" if len(classes) == 2 else "categorical")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Table | ArrayLike) -> np.ndarray:
        """Return the probability of each of `classes_`, of shape `(rows, classes)`."""
        estimate = self._predict_mean(X)
        if estimate.ndim == 1:
            return np.column_stack([1 - estimate, estimate])
        spec = self.result_.record.structure.spec
        probabilities = np.zeros((len(estimate), len(self.classes_)))
        probabilities[:, np.array(spec.factors[spec.outcome].levels)] = estimate  # a class without weight is not fitted
        return probabilities

    def predict(self, X: Table | ArrayLike) -> np.ndarray:
        """Return the most probable class of each row."""
        probabilities = self.predict_proba(X)
        if np.isnan(probabilities).any():
            raise DataError("Some rows lie in bins that the data do not identify, so have no class. Use fewer bins.")
        return self.classes_[probabilities.argmax(axis=1)]


def _find_unused_name(name: str, frame: pd.DataFrame) -> str:
    while name in frame.columns:
        name += "_"
    return name
