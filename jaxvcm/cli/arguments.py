"""The argument parser. It imports only the standard library, so that `jaxvcm --help` is fast."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from jaxvcm import __version__
from jaxvcm.options import (
    CovarianceType,
    CriterionName,
    Extrapolation,
    FamilyName,
    FloatType,
    GroupPolicy,
    MarginalEffectScale,
    MissingPolicy,
    OptimizationMethod,
    PredictionKind,
    PredictionScale,
    SamplingMethod,
    WeightType,
    get_choices,
)

ROLE_OPTIONS = ("weights", "offset", "trials")
ERROR_OPTIONS = ("dispersion", "correlation", "cluster", "weight_type")
MAX_RANGE_LENGTH = 10_000  # bounds memory; it exceeds the sweep's limit, so the sweep reports the error


class OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def parse_bin_counts(text: str) -> list[int]:
    """Expand comma-separated counts and inclusive ranges, such as "1-20,100"."""
    bin_counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        counts = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not counts or counts.start < 1:
            raise argparse.ArgumentTypeError(f"{part!r} is not a count or an ascending range, as in 1-20,100")
        bin_counts += counts[:MAX_RANGE_LENGTH]
    return bin_counts


def parse_setting(text: str) -> tuple[str, str]:
    """Split "age=25,40" into the column's name and the text of its values."""
    name, separator, values = text.partition("=")
    if not (name and separator and values):
        raise argparse.ArgumentTypeError(f"{text!r} is not a column and its values, as in age=25,40,60")
    return name.strip(), values


def build_parser() -> argparse.ArgumentParser:
    parser = OneLineErrorParser(prog="jaxvcm", description="How does the effect of one column change with another?")
    parser.add_argument("--version", action="version", version=f"jaxvcm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="run the reference experiment and the logistic example")
    demo.add_argument("--out", type=Path, default=Path("demo-output"), help="default: demo-output")

    fit = commands.add_parser("fit", help="fit one model to a file")
    _add_model_arguments(fit)
    _add_fitting_arguments(fit, get_choices(SamplingMethod) + get_choices(OptimizationMethod))
    fit.add_argument("--cov", default="auto", choices=get_choices(CovarianceType), help="for mle, map and firth")

    sweep = commands.add_parser("sweep", help="fit many numbers of bins and compare them")
    _add_model_arguments(sweep)
    _add_fitting_arguments(sweep, get_choices(SamplingMethod))
    sweep.add_argument("--bins", type=parse_bin_counts, default="1-20", help="such as 1-20,100 (default: 1-20)")
    sweep.add_argument("--criterion", default="waic", choices=get_choices(CriterionName))
    sweep.add_argument("--batch-size", type=int, help="chains under one vmap on each device")

    outcomes = commands.add_parser("outcomes", help="fit one formula to each of many outcomes")
    _add_model_arguments(outcomes, "~ s(time)")
    source = outcomes.add_argument_group("the outcomes (default: every other column of numbers, except ids and dates)")
    exclusive = source.add_mutually_exclusive_group()
    exclusive.add_argument("--outcomes", nargs="+", default=[], metavar="COLUMN", help="names, or such as 'gene_*'")
    exclusive.add_argument("--matrix", type=Path, help="a .npy, sparse .npz or .mtx file, in the order of the rows")
    source.add_argument("--names", type=Path, help="a text file with the name of each outcome of --matrix on a line")
    outcomes.add_argument("--devices", type=int, help="how many devices share the batches")

    predict = commands.add_parser("predict", help="predict a file's rows from a saved result")
    _add_result_arguments(predict)
    _add_file_arguments(predict)
    predict.add_argument("--kind", default="mean", choices=get_choices(PredictionKind))
    predict.add_argument(
        "--scale", default="response", choices=get_choices(PredictionScale), help="original undoes log(y)"
    )
    predict.add_argument("--extrapolate", default="error", choices=get_choices(Extrapolation))
    predict.add_argument("--out", type=Path, help="a CSV file or a directory (default: standard output)")

    effect = commands.add_parser("effect", help="print a column's average effect on the outcome, from a saved result")
    _add_result_arguments(effect)
    effect.add_argument("column", help="the column whose effect is estimated")
    effect.add_argument(
        "--at", action="append", default=[], type=parse_setting, metavar="COLUMN=VALUES", help="such as age=25,40,60"
    )
    effect.add_argument("--values", nargs=2, metavar=("FROM", "TO"), help="two values of the column to compare")
    effect.add_argument("--scale", default="response", choices=get_choices(MarginalEffectScale))
    return parser


def _add_result_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("saved", type=Path, help="a result.nc that --out or save() wrote")
    parser.add_argument("--prob", type=float, default=0.95)
    parser.add_argument("--groups", default="include", choices=get_choices(GroupPolicy), help="the effects of groups")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a CSV, TSV, xlsx or Parquet file")
    group = parser.add_argument_group("reading the file")
    group.add_argument("--encoding", default="utf-8", help="of a text file, such as cp932 or cp1252 (default: utf-8)")
    group.add_argument("--decimal", choices=[".", ","], help="the decimal mark, if the file is ambiguous")
    group.add_argument("--date-format", help="of dates not written as 2024-01-31, such as %%d/%%m/%%Y")
    group.add_argument("--sheet", help="the sheet of a workbook, if several have the columns")
    group.add_argument("--allow-totals", action="store_true", help="accept a row that equals the sum of other rows")


def _add_model_arguments(parser: argparse.ArgumentParser, example: str = "y ~ vc(x2, along=x1)") -> None:
    _add_file_arguments(parser)
    parser.add_argument("formula", help=f'such as "{example}"')
    parser.add_argument("--out", type=Path, help="a directory for tables, figures, a report and the saved result")
    parser.add_argument("--exclude-data", action="store_true", help="save result.nc without the training rows")
    group = parser.add_argument_group("the model")
    group.add_argument("--family", default="gaussian", choices=get_choices(FamilyName))
    group.add_argument("--tau", type=float, help="the probability of --family quantile (default: 0.5)")
    for role in ROLE_OPTIONS:
        group.add_argument(f"--{role}", metavar="COLUMN")
    group.add_argument(
        "--missing", default="raise", choices=get_choices(MissingPolicy), help="for rows with empty cells"
    )
    group = parser.add_argument_group("the errors")
    group.add_argument("--weight-type", choices=get_choices(WeightType), help="what --weights means")
    group.add_argument("--dispersion", default="auto", metavar="TERMS", help='auto, none, or such as "s(z) + x"')
    group.add_argument("--correlation", default="auto", help='auto, none, or such as "ar1(time, groups=unit)"')
    group.add_argument("--cluster", action="append", metavar="COLUMN", help="give it twice for two-way clustering")


def _add_fitting_arguments(parser: argparse.ArgumentParser, methods: Sequence[str]) -> None:
    group = parser.add_argument_group("fitting")
    group.add_argument("--method", default="nuts", choices=methods)
    group.add_argument("--draws", type=int, default=1000, help="kept from each chain (default: 1000)")
    group.add_argument("--warmup", type=int)
    group.add_argument("--chains", type=int, default=4)
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--target-accept", type=float, default=0.8, help="NUTS's target acceptance rate (default: 0.8)")
    group.add_argument("--max-tree-depth", type=int, default=9, help="NUTS's maximum tree depth (default: 9)")
    group.add_argument("--dtype", choices=get_choices(FloatType))
    group.add_argument("--devices", type=int, help="how many devices share the chains")
