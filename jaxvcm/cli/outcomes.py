"""The `outcomes` command: one formula for many outcomes."""

from argparse import Namespace
from pathlib import Path

from jaxvcm.cli.arguments import ERROR_OPTIONS, ROLE_OPTIONS
from jaxvcm.cli.messages import translate_remedies
from jaxvcm.cli.outcome_columns import read_matrix
from jaxvcm.cli.output import check_output_options, stage_output, write_csv
from jaxvcm.cli.reading import build_read_options, decode_file, read_table
from jaxvcm.cli.report import RESULT_FILENAME, build_file_stem, save_figure
from jaxvcm.errors import DataError
from jaxvcm.outcomes.curves import format_class_term
from jaxvcm.outcomes.fitting import fit_outcomes
from jaxvcm.outcomes.inputs import find_predictor_columns
from jaxvcm.outcomes.result import OutcomeFits
from jaxvcm.statistics.points import decode_points

CURVE_POINT_COUNT = 21


def run_outcomes(options: Namespace) -> None:
    check_output_options(options)
    if options.names and not options.matrix:
        raise DataError("--names applies to the columns of --matrix. Leave it out.")
    model_options = {
        name: getattr(options, name) for name in (*ROLE_OPTIONS, *ERROR_OPTIONS, "family", "tau", "missing")
    }
    columns, label_columns, has_dot = find_predictor_columns(options.formula, model_options)
    if has_dot:
        raise DataError("The formula's . would include the outcomes. Name the predictors.")
    patterns = None if options.matrix else options.outcomes
    data = read_table(options.data, build_read_options(options, columns, label_columns, outcome_patterns=patterns))
    names = None
    if options.matrix:
        outcomes = read_matrix(options.matrix, len(data))
        names = options.names and _read_names(options.names, options.encoding)
    else:
        outcomes = data.iloc[:, len(columns) :]
        if not outcomes.shape[1]:
            raise DataError(f"{options.data} has no column of numbers besides the predictors. Add some, or --matrix.")
    fits = fit_outcomes(
        options.formula, data.iloc[:, : len(columns)], outcomes, names=names, devices=options.devices, **model_options
    )
    print(fits, flush=True)
    if options.out:
        with stage_output(options.out) as directory:
            _write_results(fits, directory)
            fits.save(directory / RESULT_FILENAME, include_data=not options.exclude_data)
        print(f"\nWrote {options.out / 'summary.csv'}")


def _read_names(path: Path, encoding: str) -> list[str]:
    """Return the first tab-separated field of each line, as in the features.tsv of Cell Ranger."""
    return [line.partition("\t")[0].strip() for line in decode_file(path, encoding).splitlines() if line.strip()]


def _write_results(fits: OutcomeFits, directory: Path) -> None:
    structure = fits.record.structure
    summary = fits.summary()
    write_csv(summary.assign(message=summary["message"].map(translate_remedies)), directory / "summary.csv")
    for term in structure.spec.terms:
        if term.parent_term is not None or term.is_surface or not term.basis.is_numeric:
            continue
        (at,) = decode_points(structure.spec.factors[term.modifier], term.basis.build_grid(CURVE_POINT_COUNT)).values()
        for prefix in structure.split_classes():
            name = format_class_term(prefix, term)
            stem = build_file_stem(directory, "curve", name, ".csv")
            write_csv(fits.curve(name, at), directory / f"{stem}.csv", include_index=False)
            save_figure(fits.plot(name), directory / f"{stem}.png")
            save_figure(fits.plot_heatmap(name), directory / f"heatmap{stem.removeprefix('curve')}.png")
