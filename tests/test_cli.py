import html
import io
import os
import re
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_data
from matplotlib.figure import Figure

import jaxvcm as vcm
from benchmarks.noise_cases import simulate_data as simulate_case
from jaxvcm.cli.main import main
from jaxvcm.cli.messages import print_warnings
from jaxvcm.cli.reading import ReadOptions, read_table

DATA = simulate_data(row_count=200)[["y", "x", "z", "g"]].round(4)
FORMULA = "y ~ g + vc(x, along=z, bins=2)"
CSV = DATA.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
PROCESS_TIMEOUT_SECONDS = 300
INTERRUPT_TIMEOUT_SECONDS = 30


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run


@pytest.fixture
def data_path(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(CSV)
    return path


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "tabs": CSV.replace(",", "\t"),
    "semicolons": DATA.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": DATA.to_csv(index=False, decimal=","),
    "index column": DATA.to_csv(),
    "empty rows": CSV.replace("\n", "\n\n,,,\n", 5),
    "trailing separators": CSV.replace("\n", ",\n"),
    "spaces": CSV.replace(",", ", "),
    "title row": "Survey, wave 2\n\n" + CSV,
    "header case and spacing": " Y ,X, z,G\n" + BODY,
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_reads_csv_variants(data_path, variant):
    data_path.write_bytes(CSV_VARIANTS[variant].encode())
    assert read_table(data_path, ReadOptions(list(DATA))).to_dict("list") == DATA.to_dict("list")


def test_reads_workbooks_and_parquet(tmp_path):
    DATA.to_excel(tmp_path / "data.xlsx", index=False, startrow=2)
    DATA.to_parquet(tmp_path / "data.parquet")
    for filename in "data.xlsx", "data.parquet":
        assert read_table(tmp_path / filename, ReadOptions(list(DATA))).to_dict("list") == DATA.to_dict("list")


def test_other_encodings_need_the_flag(data_path, run_command):
    data_path.write_bytes(CSV.replace("x", "気温").encode("cp932"))
    result = run_command("fit", data_path, "y ~ 気温")
    assert result.status == 2
    assert "--encoding" in result.stderr
    assert "cp932" in result.stderr
    assert run_command("fit", data_path, "y ~ 気温", "--encoding", "cp932").status == 0


def test_infers_dates_missing_values_and_codes(data_path):
    data_path.write_text("day,n,country,dmy\n2024-01-31,NA,NA,01/02/2024\n2024-02-01,2,FR,03/02/2024\n")
    frame = read_table(data_path, ReadOptions(["day", "n", "country"]))
    assert frame.day.dt.day.tolist() == [31, 1]
    assert frame.n.isna().tolist() == [True, False]
    assert frame.country.tolist() == ["NA", "FR"]
    assert read_table(data_path, ReadOptions(["dmy"], date_format="%d/%m/%Y")).dmy.dt.month.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        pytest.param("", "is empty", id="empty"),
        pytest.param(HEADER + "\n", "no rows", id="no rows"),
        pytest.param(CSV.replace("y,x", "y,xx"), "Did you mean 'xx'", id="unknown column"),
        pytest.param(CSV.replace("z,g", "z,g,x"), "2 columns that could be 'x'", id="duplicate column"),
        pytest.param(CSV + "1,oops,1,a\n", "'oops' at row 202", id="text among numbers"),
        pytest.param("y;x;z;g\n1;NA;1;a\n2;NA;2;b\n", "'x' has 2", id="missing column"),
        pytest.param(CSV + "1,1,1,a,5\n", "Row 202.*more cells", id="one extra cell"),
        pytest.param(CSV + ",".join(map(str, DATA[["y", "x", "z"]].sum())), "Row 202.*is a total", id="total row"),
        pytest.param("y;x;z;g\n1,234;1;1;a\n2,345;2;2;b\n", "--decimal", id="ambiguous decimal mark"),
    ],
)
def test_errors_are_one_line_with_status_two(data_path, run_command, text, pattern):
    data_path.write_text(text)
    result = run_command("fit", data_path, FORMULA)
    assert result.status == 2
    assert result.stderr.count("\n") == 1
    assert re.search(pattern, result.stderr)


@pytest.mark.parametrize(("title", "row_number"), [("", 202), ("Survey\n\n", 204)])
def test_translates_the_pandas_parser_error(data_path, run_command, title, row_number):
    data_path.write_text(title + CSV + "1,1,1,a,5,6,7,8\n")
    expected = f"Cannot read {data_path}: row {row_number} has more cells than the header. Check"
    assert expected in run_command("fit", data_path, FORMULA).stderr


def build_remedy_data():
    """Return `DATA` with columns that each make the library suggest one remedy."""
    rng = np.random.default_rng(0)
    return DATA.assign(
        incomplete=DATA.x.mask(DATA.index == 3),
        label=np.where(DATA.y > 0.5, "yes", "no"),
        separated=(DATA.x > 0).astype(int),
        overdispersed=rng.negative_binomial(1, 0.1, len(DATA)),
        constant="a",
        time=np.arange(len(DATA)),
        autocorrelated=np.convolve(rng.normal(size=len(DATA) + 3), np.ones(4), "valid"),
        rare=(DATA.index < 2).astype(int),
    )


@pytest.mark.parametrize(
    ("formula", "flags", "expected_remedies"),
    [
        ("y ~ incomplete", "", ["--missing drop"]),
        ("label ~ x", "", ["--family bernoulli"]),
        ("separated ~ x", "--family bernoulli --method mle", ["--method firth", "--method map"]),
        ("y ~ x", "--method mle --cluster constant", ["--cov robust"]),
        ("overdispersed ~ x", "--family poisson --method mle --cov model", ['--dispersion "1"']),
        ("autocorrelated ~ vc(x, along=time, bins=1)", "--method mle --cov model", ['--correlation "ar1(time)"']),
        ("y ~ x", "--method mle --weights time", ["--weight-type sampling"]),
    ],
)
def test_translates_library_remedies_to_flags(data_path, run_command, formula, flags, expected_remedies):
    build_remedy_data().to_csv(data_path, index=False)
    stderr = run_command("fit", data_path, formula, *flags.split()).stderr
    for remedy in expected_remedies:
        assert remedy in stderr
    assert not re.search(r"\w='|optimize\(", stderr)


def test_translates_the_extrapolation_remedy(data_path, tmp_path, run_command):
    vcm.Model(FORMULA, DATA).optimize().save(tmp_path / "result.nc")
    DATA.assign(z=DATA.z + 10).to_csv(data_path, index=False)
    assert "--extrapolate constant" in run_command("predict", tmp_path / "result.nc", data_path).stderr
    assert run_command("predict", tmp_path / "result.nc", data_path, "--extrapolate", "constant").status == 0


def test_translates_missing_glyph_warnings_to_one_line(capsys):
    figure = Figure()
    figure.suptitle("気温", fontfamily="DejaVu Sans")
    with print_warnings():
        figure.savefig(io.BytesIO())
    stderr = capsys.readouterr().err
    assert stderr.startswith("warning: No installed font")
    assert stderr.count("\n") == 1


def test_sweep_writes_a_report_and_predict_reads_it(data_path, output_directory, run_command):
    result = run_command("sweep", data_path, FORMULA, "--bins", "1-3", "--out", output_directory)
    expected = vcm.Model(FORMULA, DATA).sweep([1, 2, 3])
    assert result.status == 0
    assert repr(expected) in result.stdout
    np.testing.assert_allclose(pd.read_csv(output_directory / "sweep.csv").elpd, expected.summary().elpd)
    page = (output_directory / "report.html").read_text()
    assert len(list(output_directory.glob("*.png"))) == 6
    assert page.count('src="data:image/png') == 6
    assert page.count("src=") == 6

    saved_path = output_directory / "result.nc"
    predictions = pd.read_csv(io.StringIO(run_command("predict", saved_path, data_path).stdout))
    np.testing.assert_allclose(predictions.estimate, expected.predict().estimate)
    assert run_command("predict", saved_path, data_path, "--out", data_path).status == 2
    assert data_path.read_text() == CSV

    assert run_command("fit", data_path, "y ~ x", "--out", output_directory).status == 0
    assert not (output_directory / "sweep.csv").exists()


@pytest.mark.parametrize("command", ["fit", "sweep"])
def test_predicts_from_a_file_saved_without_data(data_path, output_directory, run_command, command):
    model = vcm.Model(FORMULA, DATA)
    expected = model.fit() if command == "fit" else model.sweep([1, 2, 3])
    flags = ["--bins", "1-3"] if command == "sweep" else []
    assert run_command(command, data_path, FORMULA, *flags, "--exclude-data", "--out", output_directory).status == 0

    saved_path = output_directory / "result.nc"
    predictions = pd.read_csv(io.StringIO(run_command("predict", saved_path, data_path).stdout))
    np.testing.assert_allclose(predictions.estimate, expected.predict().estimate)
    loaded = vcm.load(saved_path)
    loaded_fit = loaded if command == "fit" else loaded.best()
    with pytest.raises(vcm.DataError, match="include_data"):
        loaded_fit.residuals()


def test_exclude_data_needs_an_output_directory(data_path, run_command):
    result = run_command("fit", data_path, FORMULA, "--exclude-data")
    assert result.status == 2
    assert "Add --out" in result.stderr


def test_passes_sampler_options_to_the_library(data_path, run_command):
    stdout = run_command("fit", data_path, FORMULA, "--target-accept", 0.95, "--max-tree-depth", 5).stdout
    model = vcm.Model(FORMULA, DATA)
    assert repr(model.fit(target_accept=0.95, max_tree_depth=5)) in stdout
    assert repr(model.fit()) not in stdout


@pytest.mark.parametrize("command", ["fit", "sweep"])
@pytest.mark.parametrize(("flag", "value"), [("--target-accept", 1.5), ("--max-tree-depth", 0)])
def test_invalid_sampler_options_name_their_flag(data_path, run_command, command, flag, value):
    result = run_command(command, data_path, FORMULA, flag, value)
    assert result.status == 2
    assert flag in result.stderr


def test_output_never_replaces_a_users_file(data_path, run_command):
    user_file = data_path.with_name("summary.csv")
    user_file.write_text("user content")
    assert run_command("fit", data_path, FORMULA, "--out", data_path.parent).status == 2
    assert user_file.read_text() == "user content"


def test_output_escapes_names_and_labels(data_path, output_directory, run_command):
    DATA.rename(columns={"x": "=1+1", "z": "<b>/z"}).replace({"g": {"b": "@cmd"}}).to_csv(data_path, index=False)
    formula = "y ~ `=1+1` + s(`<b>/z`, bins=2) + s(g)"
    assert run_command("fit", data_path, formula, "--method", "mle", "--out", output_directory).status == 0
    assert "'=1+1" in pd.read_csv(output_directory / "summary.csv").parameter.tolist()
    assert "'@cmd" in pd.read_csv(output_directory / "curve_s_g.csv").g.tolist()
    assert "<b>" not in (output_directory / "report.html").read_text()


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "jaxvcm", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert imported_modules.isdisjoint({"jax", "numpy", "pandas", "matplotlib"})


def test_demo_runs_with_a_private_cache(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "jaxvcm", "demo"],
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        timeout=PROCESS_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    assert "30.3112" in process.stdout
    assert "warning" not in process.stderr
    assert len(pd.read_csv(tmp_path / "demo-output/sweep.csv")) == 21
    if sys.platform == "linux":
        assert (tmp_path / "cache/jaxvcm/compiled").stat().st_mode & 0o777 == 0o700


COMMAND_THAT_PRINTS_COMPILATIONS = """
import signal
import jax

def print_compilation(event, duration, **details):
    if event.endswith("backend_compile_duration"):
        print("compiled", details["fun_name"], flush=True)

jax.monitoring.register_event_duration_secs_listener(print_compilation)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process inherits an ignored SIGINT
import jaxvcm.__main__
"""


def test_interrupt_stops_sampling(data_path, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND_THAT_PRINTS_COMPILATIONS, "fit", data_path, FORMULA, "--warmup", "100000000"],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        timeout = threading.Timer(PROCESS_TIMEOUT_SECONDS, process.kill)
        timeout.start()
        try:
            assert any(re.match("compiled.*run_chunk", line) for line in process.stdout), "the sampler did not start"
            process.send_signal(signal.SIGINT)
            assert process.wait(INTERRUPT_TIMEOUT_SECONDS) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            timeout.cancel()
            process.kill()


def test_error_options_reach_the_report_and_the_forecast(tmp_path, run_command):
    data = simulate_case("series", 0.8, True, 0).assign(time=lambda frame: (479 * frame.z).round())
    data.to_csv(tmp_path / "series.csv", index=False)
    flags = ["--method", "laplace", "--correlation", "ar1(time)", "--dispersion", "x", "--out", tmp_path / "out"]
    stdout = run_command("fit", tmp_path / "series.csv", "y ~ x", *flags).stdout
    description = "dispersion='x', correlation='ar1(time)'"
    assert description in stdout
    assert html.escape(description) in (tmp_path / "out" / "report.html").read_text()
    future = pd.DataFrame({"x": [0.5, 0.5], "time": [480, 600]})
    future.to_csv(tmp_path / "future.csv", index=False)
    saved = tmp_path / "out" / "result.nc"
    actual = pd.read_csv(io.StringIO(run_command("predict", saved, tmp_path / "future.csv").stdout))
    np.testing.assert_allclose(actual.estimate, vcm.load(saved).predict(future).estimate, rtol=1e-6)
    assert abs(actual.estimate[0] - actual.estimate[1]) > 0.01
