import contextlib

import formulaic
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import record_compilations, simulate_data
from hypothesis import given
from hypothesis import strategies as st

import jaxvcm as vcm
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.tokens import quote_name

DATA = simulate_data(row_count=120)
FORMULA_TOKENS = [*"xzg102++-*:(),'`[].", "**", "I(", "vc(", "s(", "C(", "along=", "bins="]


@pytest.mark.parametrize(
    "terms",
    [
        "g * x",
        "0 + g + x",
        "g:x",
        "(g + x + z)**2",
        "g / x - 1",
        "C(w) * g",
        "np.log(z) + I(x**2) + scale(o) + center(x):g",
        "C(g, levels=['c', 'a', 'b'])",
    ],
)
def test_ordinary_terms_equal_formulaic(terms):
    expected = formulaic.model_matrix(terms, DATA)
    design = vcm.Model(f"y ~ {terms}", DATA).design
    actual = {column.name: design.data.compute_product(column.product) for column in design.spec.columns}
    assert set(actual) == set(expected.columns)
    for name, values in expected.items():
        np.testing.assert_allclose(np.broadcast_to(actual[name], len(DATA)), values, atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"I\(x\*\*2\)"),
        ("y ~ x**2", r"I\(x\*\*2\)"),
        ("y ~ (x)**2", r"I\(x\*\*2\)"),
        ("y ~ s(z, by=x)", r"vc\(x, along=z\)"),
        ("y ~ vc(x, by=z)", r"vc\(x, along=z\)"),
        ("y ~ vc(x, z)", "along"),
        ("y ~ vc(xx, along=z)", "Did you mean 'x'"),
        ("y ~ vc(x, along=z, bin=3)", "Did you mean 'bins'"),
        ("y ~ vc(x, along=z, bins=0)", "whole number"),
        ("y ~ vc(x, along=z, bins=2.5)", "whole number"),
        ("y ~ vc(x, along=z, bins=L)", "f-string"),
        ("y ~ vc(x, along=z, bins=10000000)", "limit of 1,000"),
        ("y ~ vc(x, along=z, edges=[0, 2, 1, 3])", "must increase"),
        ("y ~ vc(x, along=z, basis='cyclic')", "range="),
        ("y ~ vc(x, along=z, basis='segments', smooth='rw1')", "cannot be smoothed"),
        ("y ~ vc(x, along=g, bins=3)", "categorical"),
        ("y ~ vc(x, along=z):g", "interaction"),
        ("y ~ vc(x, along=z) + vc(x, along=z, bins=2)", "2 times"),
        ("y ~ y + x", "also a term"),
        ("x + z", "one ~"),
        ("y ~ x +", "Cannot read"),
        ("y ~ 2 * x", r"I\(2 \* x\)"),
        ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "limit is 20"),
        ("y ~ I(" + "-" * 5000 + "x)", "limit"),
        ("y ~ " + "*".join(f"I(x + {i})" for i in range(40)), "limit of 2,000 terms"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_formula_raises_with_a_remedy(formula, message):
    with pytest.raises(vcm.FormulaError, match=message):
        vcm.Model(formula, DATA)


@pytest.mark.parametrize(
    "term",
    [
        "open('{path}', 'w')",
        "I(open('{path}', 'w'))",
        "{{open('{path}', 'w')}}",
        "x.to_csv('{path}')",
        "vc(x, along=z, bins=open('{path}', 'w'))",
        "C(g, levels=[open('{path}', 'w')])",
        "I((lambda: x)())",
        "I(x[0])",
        "np.save('{path}', x)",
    ],
)
def test_formula_executes_no_code(term, tmp_path):
    with pytest.raises(vcm.FormulaError):
        vcm.Model("y ~ " + term.format(path=tmp_path / "output"), DATA)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "replacements", "options", "message"),
    [
        ("y ~ x", {"x": DATA.x.mask(DATA.index < 3)}, {}, "'x' has 3.*missing='drop'"),
        ("y ~ x", {"x": DATA.x.mask(DATA.index == 7, np.inf)}, {}, "infinite.*row 7"),
        ("y ~ log(x)", {}, {}, r"log\(x\).*undefined"),
        ("y ~ vc(x, along=z)", {"z": 1.0}, {}, "modifier 'z' is constant"),
        ("y ~ vc(x, along=z)", {"x": 1.0}, {}, "'x' is constant"),
        ("y ~ x", {"y": 1.0}, {}, "outcome 'y' is constant"),
        ("y ~ x + z + o + u", {"u": 2 * DATA.x - DATA.z}, {}, "'x', 'z', 'u' are collinear"),
        ("y ~ x:z + vc(x, along=z, bins=3)", {}, {}, "collinear with.*'x:z'"),
        ("y ~ vc(x, along=z, range=(0, 2))", {}, {}, "outside the range 0 to 2"),
        ("y ~ x", {"x": DATA.x.astype(object).mask(DATA.index == 9, "oops")}, {}, "'oops' at row 9"),
        ("y ~ x", {"x": DATA.x.astype(str)}, {}, "numbers as text"),
        ("y ~ x", {"x": DATA.x.round(2).astype(str) + " kg"}, {}, "kg' at row 0"),
        ("y ~ x", {"x": DATA.t.astype(str) + " Jan 2024"}, {}, "dates as text"),
        ("y ~ vc(x, along=z)", {"z": "2024-01-" + (DATA.t + 10).astype(str)}, {}, "dates as text"),
        ("g ~ x", {}, {}, "must be numeric"),
        ("g ~ x", {}, {"family": "bernoulli"}, "two labels"),
        ("w ~ x", {}, {"family": "bernoulli"}, "0 or 1"),
        ("y ~ x", {}, {"family": "poisson"}, "a count"),
        ("w ~ x", {}, {"family": "binomial"}, "needs trials"),
        ("w ~ x", {}, {"family": "binomial", "trials": "t"}, "at most 't'"),
        ("w ~ x", {"o": 100 * DATA.t}, {"family": "poisson", "offset": "o"}, r"log\(o\)"),
        ("y ~ x", {"x": [[1]] * 120}, {}, "lists"),
        ("y ~ z", {}, {"weights": "x"}, "zero or more"),
        ("y ~ x", {}, {"family": "gausian"}, "Did you mean 'gaussian'"),
        ("y ~ x", {}, {"priors": {"sigm": dist.HalfNormal(1)}}, "Did you mean 'sigma'"),
        ("y ~ x", {}, {"priors": {"sigma": dist.Normal(0, 1)}}, "positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_data_raises_before_compilation(formula, replacements, options, message):
    with record_compilations() as function_names, pytest.raises(vcm.DataError, match=message):
        vcm.Model(formula, DATA.assign(**replacements), **options)
    assert function_names == []


def test_record_compilations_detects_a_compilation():
    """Positive control for the tests that expect no compilation. It holds on a persistent cache hit too."""

    @jax.jit
    def increment_values(values):
        return values + 1

    with record_compilations() as function_names:
        increment_values(np.ones(3))
        increment_values(np.zeros(3))
    assert function_names == ["jit(increment_values)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": 5}, "must list"),
        ({"bins": []}, "must list"),
        ({"bins": [0]}, "whole number"),
        ({"bins": range(1, 10**9)}, "limit"),
        ({"bins": [2], "draws": 10**10}, "limit is .* GiB"),
        ({"bins": [2], "criterion": "aic"}, "not known"),
        ({"bins": [2], "devices": 99}, "devices"),
    ],
)
def test_invalid_sweep_options_raise(options, message):
    with pytest.raises(vcm.DataError, match=message):
        vcm.Model("y ~ vc(x, along=z)", DATA).sweep(**options)


def test_level_count_above_the_limit_raises():
    data = {"y": np.arange(2e6), "g": np.arange(2 * 10**6) // 2}
    with pytest.raises(vcm.DataError, match="1,000,000 levels; the limit is 100,000"):
        vcm.Model("y ~ s(C(g))", data)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("vc(x, along=z)", {"x": ("cubic", "adaptive"), "s(z)": ("cubic", "adaptive")}),
        ("z + vc(x, along=z, bins=2)", {"x": ("segments", "none")}),
        ("log(z) + vc(x, along=z, bins=9, smooth='rw2')", {"x": ("cubic", "rw2")}),
        ("vc(x, along=z, basis='linear', intercept=False)", {"x": ("linear", "adaptive")}),
        (
            "vc(x, along=z, basis='cyclic', range=(0, 3))",
            {"x": ("cyclic", "adaptive"), "s(z)": ("cyclic", "adaptive")},
        ),
        ("vc(x, along=g)", {"x": ("groups", "pooled"), "s(g)": ("groups", "pooled")}),
    ],
)
def test_default_bases_and_automatic_varying_intercept(terms, expected):
    spec = vcm.Model(f"y ~ {terms}", DATA).design.spec
    assert {term.name: (term.basis.kind, term.basis.smooth) for term in spec.terms} == expected


@given(st.text(min_size=1, max_size=8))
def test_quoted_name_round_trips_through_the_parser(name):
    source = parse_expression(f"log({quote_name(name)} + 1)").source
    assert parse_expression(source).find_columns() == [name]


@given(st.lists(st.sampled_from(FORMULA_TOKENS), max_size=9))
@pytest.mark.filterwarnings("ignore::jaxvcm.ModelWarning")
def test_random_formula_builds_or_raises_a_documented_error(tokens):
    with contextlib.suppress(vcm.FormulaError, vcm.DataError):
        assert "Priors:" in str(vcm.Model("y ~ " + " ".join(tokens), DATA))
