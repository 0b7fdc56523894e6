"""The implementation of each command."""

import csv
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

import pandas as pd

import jaxvcm as vcm
from jaxvcm.cli.arguments import ERROR_OPTIONS, ROLE_OPTIONS
from jaxvcm.cli.messages import translate_findings
from jaxvcm.cli.outcomes import run_outcomes
from jaxvcm.cli.output import (
    check_output_directory,
    check_output_options,
    resolve_prediction_path,
    write_csv,
    write_predictions,
)
from jaxvcm.cli.reading import build_read_options, read_table
from jaxvcm.cli.report import REPORT_FILENAME, write_report
from jaxvcm.design.formula.terms import find_used_columns
from jaxvcm.design.spec import Factor
from jaxvcm.error_models.options import build_error_options
from jaxvcm.errors import DataError
from jaxvcm.model import Model
from jaxvcm.options import SamplingMethod, get_choices
from jaxvcm.statistics.prediction_request import get_optional_input_types
from jaxvcm.statistics.scenarios import find_variable

SAMPLING_OPTIONS = (
    "method",
    "draws",
    "warmup",
    "chains",
    "seed",
    "target_accept",
    "max_tree_depth",
    "dtype",
    "devices",
)


def run_fit(options: Namespace) -> None:
    is_sampling = options.method in get_choices(SamplingMethod)
    if is_sampling and options.cov != "auto":
        raise DataError("--cov applies to a point estimate. Add --method mle, or leave --cov out.")
    model = _build_model(options)
    result: vcm.Fit | vcm.Estimate
    if is_sampling:
        result = model.fit(**{name: getattr(options, name) for name in SAMPLING_OPTIONS})
    else:
        result = model.optimize(method=options.method, cov=options.cov, cluster=options.cluster)
    print(result)
    if options.out:
        with write_report(options.out, model, result, include_data=not options.exclude_data) as report:
            report.add_fit(result)
        print(f"\n{translate_findings(result.check())}\n\nWrote {options.out / REPORT_FILENAME}")


def run_sweep(options: Namespace) -> None:
    model = _build_model(options)
    sampling_options = {name: getattr(options, name) for name in SAMPLING_OPTIONS}
    sweep = model.sweep(options.bins, criterion=options.criterion, batch_size=options.batch_size, **sampling_options)
    print(sweep, flush=True)
    if options.out:
        with write_report(options.out, model, sweep, include_data=not options.exclude_data) as report:
            report.add_sweep(sweep)
        print(f"\nWrote {options.out / REPORT_FILENAME}")


def run_predict(options: Namespace) -> None:
    output_path = options.out and resolve_prediction_path(options.out, [options.data, options.saved])
    result = _load_result(options)
    required_kinds = result.inputs(options.kind, options.groups, options.scale)
    required_columns = list(required_kinds)
    column_kinds = get_optional_input_types(result.record) | required_kinds
    label_columns = [name for name, kind in column_kinds.items() if kind == "text"]
    number_columns = [name for name, kind in column_kinds.items() if kind == "number"]
    read_options = build_read_options(
        options,
        required_columns,
        label_columns,
        number_columns=number_columns,
        optional_columns=[name for name in column_kinds if name not in required_columns],
        include_all_columns=not required_columns,
    )
    data = read_table(options.data, read_options)
    predictions = result.predict(data, options.kind, options.prob, options.extrapolate, options.groups, options.scale)
    if predictions.columns.nlevels > 1:  # a column for each class
        predictions.columns = pd.Index([f"{summary}[{label}]" for summary, label in predictions.columns.tolist()])
    inputs = data.rename(columns=lambda name: f"`{name}`" if name in predictions else name)
    table = pd.concat([inputs, predictions], axis=1)
    if output_path:
        write_predictions(table, output_path)
    else:
        write_csv(table, sys.stdout, include_index=False)


def run_effect(options: Namespace) -> None:
    result = _load_result(options)
    if result.record.design is None:
        raise DataError(f"{options.saved} has no rows to average an effect over. Fit again without --exclude-data.")

    def parse_values(name: str, texts: Sequence[str]) -> list[object]:
        factor = find_variable(result.record.structure.spec, name, options.groups).factor
        return [_parse_value(factor, text.strip()) for text in texts]

    at = {name: parse_values(name, next(csv.reader([text]))) for name, text in options.at}
    if len(at) < len(options.at):
        raise DataError("--at names a column twice. List its values once, as in --at age=25,40,60.")
    values = options.values and parse_values(options.column, options.values)
    table = result.estimate_effect(options.column, at, values, None, options.scale, options.prob, options.groups)
    write_csv(table, sys.stdout, include_index=False)


def run_demo(options: Namespace) -> None:
    check_output_directory(options.out)
    print("The reference experiment: y = 1 + 2 x1 + beta(x1) x2 + noise, with beta(x1) = (x1 - 2.5)^2 / 5.\n")
    model = Model("y ~ x1 + vc(x2, along=x1, bins=5, range=(0, 5))", vcm.datasets.quadratic())
    sweep = model.sweep([*range(1, 21), 100], draws=1500)
    print(sweep, "\n\nThe logistic example: who buys ice cream, by temperature.\n", flush=True)
    estimate = Model("bought ~ temperature", vcm.datasets.ice_cream(), family="bernoulli").optimize()
    print(f"{estimate}\nDecision boundary: {estimate.decision_boundary()['estimate']:.4f} degrees C", flush=True)
    with write_report(options.out, model, sweep) as report:
        report.add_sweep(sweep, truth=vcm.datasets.quadratic_effect)
        report.add_table("Logistic example", "logistic", estimate.summary())
        report.add_figure("logistic", estimate.plot())
    print(f"\nWrote {options.out / REPORT_FILENAME}")


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "fit": run_fit,
    "sweep": run_sweep,
    "outcomes": run_outcomes,
    "predict": run_predict,
    "effect": run_effect,
    "demo": run_demo,
}


def _load_result(options: Namespace) -> vcm.Fit | vcm.Estimate | vcm.Average:
    saved = vcm.load(options.saved)
    if isinstance(saved, vcm.OutcomeFits):
        raise DataError(f"{options.saved} holds many outcomes. Fit one with jaxvcm fit, and use that result.")
    return saved.average() if isinstance(saved, vcm.Sweep) else saved


def _parse_value(factor: Factor, text: str) -> object:
    """Return the level or number that `text` spells. Dates stay text, which the library reads."""
    for level in factor.levels:
        if str(level) == text:
            return level
    if factor.kind in ("date", "duration") or any(isinstance(level, str) for level in factor.levels):
        return text
    try:
        return float(text)
    except ValueError:
        raise DataError(f"{factor.name!r} holds numbers, but got {text!r}. Write values like 25,40.5.") from None


def _build_model(options: Namespace) -> Model:
    """Validate the output options, read the data, and build and print the model."""
    check_output_options(options)
    roles = {role: getattr(options, role) for role in ROLE_OPTIONS}
    used_columns = find_used_columns(options.formula, roles.values())
    columns = list(used_columns.names)
    label_columns = list(used_columns.label_names)
    error_options = {name: getattr(options, name) for name in ERROR_OPTIONS}
    parsed_options = build_error_options(**error_options)
    # 1.1 and 1.10 are different clusters.
    label_columns += [name for name in parsed_options.cluster if name not in columns]
    columns = list(dict.fromkeys([*columns, *parsed_options.find_columns()]))
    read_options = build_read_options(options, columns, label_columns, include_all_columns=used_columns.has_dot)
    data = read_table(options.data, read_options)
    model = Model(
        options.formula, data, family=options.family, tau=options.tau, missing=options.missing, **roles, **error_options
    )
    print(model, end="\n\n", flush=True)
    return model
