"""Write docs/api.md from the docstrings."""

import inspect
import re
from pathlib import Path

import jaxvcm as vcm
from jaxvcm.results.average import Average
from jaxvcm.results.checks import CheckReport
from jaxvcm.results.criterion import Criterion
from jaxvcm.results.hypotheses import TermTest


def entry(name: str, thing: object, level: int, called: bool = True) -> str:
    if called and callable(thing):
        given = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
        signature = str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))
        name += re.sub(r"<function (\w+) at \w+>", r"\1", signature)
    return f"{'#' * level} `{name}`\n\n{inspect.getdoc(thing)}\n"


def methods(owner: type, skip: tuple[type, ...] = ()) -> list[str]:
    public = [(name, each) for name, each in inspect.getmembers(owner) if not name.startswith("_")]
    return [
        entry(f"{owner.__name__}.{name}", each, 3)
        for name, each in public
        if (inspect.isfunction(each) or isinstance(each, property))
        and each.__doc__
        and not any(getattr(other, name, None) is each for other in skip)
    ]


def reference() -> str:
    parts = ["# API reference\n\nBuilt from the docstrings. `Estimate` and `Average` also have the methods that they"]
    parts += [
        "share with `Fit`; see [reading results](results.md).\n",
        entry("Model", vcm.Model, 2),
        *methods(vcm.Model),
    ]
    for owner in vcm.Fit, vcm.Estimate, vcm.Sweep, Average:
        shared = (vcm.Fit,) if owner in (vcm.Estimate, Average) else ()
        parts += [entry(owner.__name__, owner, 2, called=False), *methods(owner, shared)]
    parts += [entry(name, getattr(vcm, name), 2) for name in ("compare", "load")]
    plain = [
        Criterion,
        TermTest,
        CheckReport,
        vcm.FormulaError,
        vcm.DataError,
        vcm.ModelWarning,
        vcm.ConvergenceWarning,
    ]
    parts += [entry(owner.__name__, owner, 2, called=False) for owner in plain]
    for module in vcm.datasets, vcm.core, vcm.energy:
        own = [name for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__]
        parts.append(entry(module.__name__, module, 2))
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            thing = getattr(module, name)
            parts.append(entry(name, thing, 3, called=not inspect.isclass(thing)))
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
