"""The opening of the report: what was fitted, and how."""

import html
from typing import TYPE_CHECKING

import jaxvcm as vcm
from jaxvcm.core.families.classes import ClassFamily
from jaxvcm.design.description import describe_classes
from jaxvcm.design.spec import Spec, Term

if TYPE_CHECKING:
    from jaxvcm.records import ModelRecord

OPTIMIZATION_LABELS = {
    "mle": "Maximum likelihood",
    "map": "The posterior mode",
    "firth": "Firth's bias-reduced likelihood",
}


def render_overview(result: vcm.Fit | vcm.Estimate | vcm.Sweep) -> str:
    fit = result[min(result.record.fits)] if isinstance(result, vcm.Sweep) else result
    if isinstance(result, vcm.Sweep) and len(result.problems) < len(result):
        fit = result.best()
    items = _describe_model(fit.record) | {"Method": [_describe_method(fit)], "Error model": [fit.error_model]}
    if isinstance(result, vcm.Sweep):
        items["Number of bins"] = [_describe_choice(result)]
    items["Software"] = [f"jaxvcm {vcm.__version__}"]
    rows = (f"<dt>{name}</dt><dd>{'<br>'.join(map(html.escape, lines))}</dd>" for name, lines in items.items() if lines)
    return f"<dl>{''.join(rows)}</dl>"


def _describe_model(record: ModelRecord) -> dict[str, list[str]]:
    spec = record.structure.spec
    family = record.structure.family
    outcome = spec.factors[spec.outcome]
    event = f" = {outcome.levels[-1] if outcome.levels else 1}" if family.is_binary else ""
    classes = f"; {describe_classes(spec, family)}" if isinstance(family, ClassFamily) else ""
    dropped_note = f", after {spec.dropped_row_count:,} incomplete ones were dropped" if spec.dropped_row_count else ""
    roles = {"Weights": spec.weights, "Offset": spec.offset, "Trials": spec.trials}
    mean_columns = {term.mean_column for term in spec.terms}
    constant_effects = dict.fromkeys(
        ":".join(spec.factors[source].name for source, _ in column.product)
        for index, column in enumerate(spec.columns)
        if column.product and index not in mean_columns
    )
    return {
        "Outcome": [f"{outcome.name}{event}: {family.label} family, {family.link.name} link{classes}"],
        "Rows": [f"{record.structure.row_count:,}{dropped_note}"],
        **{role: [spec.factors[source].name] for role, source in roles.items() if source},
        "Varying effects": list(dict.fromkeys(_describe_term(spec, term) for term in spec.terms)),
        "Constant effects": [", ".join(constant_effects)] if constant_effects else [],
    }


def _describe_term(spec: Spec, term: Term) -> str:
    subject = ":".join(spec.factors[source].name for source, _ in term.covariate) or "The intercept"
    modifier_name = spec.factors[term.modifier].name
    basis = term.basis
    if not basis.is_numeric:
        shape = f"by {modifier_name}: {basis.bin_count:,} partially pooled groups"
    else:
        smoothing = f"{basis.smooth} smoothing learned from the data" if basis.is_penalized else "no smoothing"
        bin_counts = " x ".join(f"{margin.bin_count:,}" for margin in basis.margins)
        shape = f"along {modifier_name}: {basis.kind} basis on {bin_counts} bins, {smoothing}"
    return f"{subject}, {shape}{' (added automatically)' if term.parent_term else ''}"


def _describe_method(fit: vcm.Fit | vcm.Estimate) -> str:
    status = "It converged." if fit.converged else "It has NOT converged."
    if isinstance(fit, vcm.Estimate):
        is_penalized = any(term.basis.is_penalized for term in fit.record.structure.spec.terms)
        penalty_note = ", penalized, with scales by REML" if is_penalized else ""
        return f"{OPTIMIZATION_LABELS[fit.method]}{penalty_note}. {status}"
    chain_count, draw_count, _ = fit.record.posterior.coefficients.shape
    if fit.method == "laplace":
        method = f"The Laplace approximation of the posterior, {chain_count * draw_count:,} draws"
    else:
        method = f"Posterior sampling by NUTS, {chain_count} chains of {draw_count:,} draws"
    return f"{method}. {status} {fit.record.convergence.message or ''}".strip()


def _describe_choice(sweep: vcm.Sweep) -> str:
    candidates = f"{len(sweep)} candidates from {sweep.bins[0]} to {sweep.bins[-1]}"
    if len(sweep.problems) == len(sweep):
        return f"None of the {candidates} gave a usable fit."
    return (
        f"{sweep.best().bins}, chosen by {sweep.criterion.upper()} among {candidates}: the fewest within one standard "
        "error of the top. The curves' intervals and tests allow for this choice."
    )
