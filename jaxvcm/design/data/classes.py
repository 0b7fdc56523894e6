"""The classes of an ordinal or categorical outcome, and their order."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.data.frames import Label
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.terms import parse_categorical_call
from jaxvcm.design.spec import Factor
from jaxvcm.errors import DataError, format_list, warn
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory

MAX_CLASS_COUNT = 50
MAX_LISTED_CLASSES = 12
INFORMATION_COPIES = 4  # of the matrix that each row has in the predictors


def encode_classes(
    family: ClassFamily, source: str, factor: Factor, values: np.ndarray, frame: pd.DataFrame
) -> tuple[Factor, np.ndarray]:
    """Return the outcome as a categorical factor whose levels are the classes that occur, and each row's index."""
    call = parse_categorical_call(source)
    argument = call.argument if call else parse_expression(source)
    dtype = None if argument.column is None else frame[argument.column].dtype
    name = argument.column or argument.source
    if factor.kind not in ("number", "category"):
        raise DataError(f"{name!r} holds {factor.kind}s, but family={family.name!r} needs classes. Convert it.")

    used_values, class_index = np.unique(values, return_inverse=True)
    if len(used_values) > MAX_CLASS_COUNT:
        raise DataError(
            f"{name!r} has {len(used_values):,} distinct values, but family={family.name!r} allows {MAX_CLASS_COUNT} "
            "classes. Merge classes, or use a family for numbers."
        )
    byte_count = INFORMATION_COPIES * FLOAT64_BYTES * len(values) * (len(used_values) - 1) ** 2
    check_memory(byte_count, f"An outcome with {len(used_values)} classes", "Merge classes, or use fewer rows.")
    labels = [factor.levels[int(value)] if factor.levels else _to_number_label(value) for value in used_values]

    has_listed_levels = bool(call and call.levels)
    is_categorical_dtype = isinstance(dtype, pd.CategoricalDtype)
    if family.is_ordered and not (has_listed_levels or getattr(dtype, "ordered", False)):
        if any(isinstance(label, str) for label in labels):
            raise DataError(_describe_missing_order(name, argument.source, labels))
        class_index = np.argsort(np.argsort(labels))[class_index]
        labels = sorted(labels)
    declared = getattr(dtype, "categories", ()) if is_categorical_dtype and not has_listed_levels else factor.levels
    if len(labels) > 1 and (unused := [each for each in declared if each not in labels and str(each) not in labels]):
        warn(f"No row of {name!r} has the class {format_list(map(repr, unused))}, so the model leaves it out.")
    return replace(factor, name=name, kind="category", levels=tuple(labels)), class_index.astype(np.int32)


def _to_number_label(value: float) -> Label:
    return int(value) if float(value).is_integer() else float(value)


def _describe_missing_order(name: str, source: str, labels: list[Label]) -> str:
    listed = ", ".join(map(repr, labels[:MAX_LISTED_CLASSES])) + ", ..." * (len(labels) > MAX_LISTED_CLASSES)
    return (
        f"family='ordinal' needs the order of the classes, but {name!r} holds text, which has none. Write the outcome "
        f"as C({source}, levels=[{listed}]), with the levels rearranged from the lowest to the highest. An ordered "
        "Categorical or numbers also give an order. For classes without one, use family='categorical'."
    )
