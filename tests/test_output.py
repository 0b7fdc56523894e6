"""The command never loses a file of the user's, and checks its destination before it computes."""

import errno
import json
import os
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import DATA_DIRECTORY

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.cli.output import REPORT_MANIFEST_FILENAME, check_output_directory, stage_output

CLEAN_PATH = DATA_DIRECTORY / "inputs" / "clean.csv"


def publish_files(directory, content, filenames=("summary.csv", "terms.csv")):
    check_output_directory(directory)
    with stage_output(directory) as staging_directory:
        for filename in filenames:
            (staging_directory / filename).write_text(content)


@pytest.fixture(scope="module")
def run_predict(tmp_path_factory):
    saved_path = tmp_path_factory.mktemp("saved") / "result.nc"
    vcm.Model("visits ~ price", pd.read_csv(CLEAN_PATH)).optimize().save(saved_path)
    return lambda output_path, *flags: main(
        ["predict", str(saved_path), str(CLEAN_PATH), "--out", str(output_path), *flags]
    )


@pytest.mark.parametrize("name", ["file/out", "x" * 300 + "/out", "read-only/out"])
def test_unwritable_directory_is_found_before_the_fit(tmp_path, capsys, monkeypatch, name):
    def refuse_directory(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    (tmp_path / "file").touch()
    if name.startswith("read-only"):  # permission bits do not restrict root
        monkeypatch.setattr(tempfile, "mkdtemp", refuse_directory)
    assert main(["fit", str(CLEAN_PATH), "visits ~ price", "--out", str(tmp_path / name)]) == 2
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.startswith("jaxvcm: error: --out")
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("filename", ["Summary.csv", "REPORT.HTML", "Curve_x.csv"])
def test_guard_ignores_letter_case(tmp_path, filename):
    (tmp_path / filename).touch()
    with pytest.raises(vcm.DataError, match=f"{filename}, which is your own file"):
        check_output_directory(tmp_path)


def test_edited_output_is_not_replaced(tmp_path):
    publish_files(tmp_path, "first")
    (tmp_path / "terms.csv").write_text("edited")
    with pytest.raises(vcm.DataError, match=r"terms\.csv, which you have changed"):
        publish_files(tmp_path, "second")
    assert (tmp_path / "summary.csv").read_text() == "first"


def test_file_created_during_the_run_is_not_replaced(tmp_path):
    with pytest.raises(vcm.DataError, match="your own file"), stage_output(tmp_path) as staging_directory:
        (staging_directory / "summary.csv").write_text("generated")
        (tmp_path / "summary.csv").write_text("user content")
    assert (tmp_path / "summary.csv").read_text() == "user content"


def test_interrupted_run_can_be_repeated(tmp_path, monkeypatch):
    def replace_except_terms(source, target):
        if target.name == "terms.csv":
            raise KeyboardInterrupt
        os.replace(source, target)

    publish_files(tmp_path, "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_except_terms)
        publish_files(tmp_path, "second")
    publish_files(tmp_path, "third")
    assert (tmp_path / "terms.csv").read_text() == "third"


def test_manifest_of_filenames_is_accepted(tmp_path):
    (tmp_path / "sweep.csv").touch()
    (tmp_path / REPORT_MANIFEST_FILENAME).write_text(json.dumps(["sweep.csv"]))
    publish_files(tmp_path, "new")
    assert sorted(os.listdir(tmp_path)) == [REPORT_MANIFEST_FILENAME, "summary.csv", "terms.csv"]


@pytest.mark.parametrize("content", [b"", b"[1]", b"null", b'{"summary.csv": 1}', b"\xff"])
def test_damaged_manifest_is_reported(tmp_path, content):
    (tmp_path / REPORT_MANIFEST_FILENAME).write_bytes(content)
    with pytest.raises(vcm.DataError, match="is damaged"):
        check_output_directory(tmp_path)


def test_predict_replaces_only_its_own_output(tmp_path, run_predict):
    publish_files(tmp_path, "report")
    (tmp_path / "notes.csv").write_text("user content")
    assert [run_predict(tmp_path / filename) for filename in ("notes.csv", "summary.csv")] == [2, 2]
    assert (tmp_path / "notes.csv").read_text() == "user content"
    assert run_predict(tmp_path) == 0
    first_lower = pd.read_csv(tmp_path / "predictions.csv").lower
    publish_files(tmp_path, "second report")
    assert run_predict(tmp_path, "--prob", "0.5") == 0
    assert (pd.read_csv(tmp_path / "predictions.csv").lower > first_lower).all()


def test_failed_write_keeps_earlier_predictions(tmp_path, run_predict, monkeypatch):
    def write_partially(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    assert run_predict(tmp_path) == 0
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "write_text", write_partially)
    assert run_predict(tmp_path, "--prob", "0.5") == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
