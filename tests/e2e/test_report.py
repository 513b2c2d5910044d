"""The files of `hfr evaluate` and `hfr report`, and a model's card."""

import csv
import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from bs4 import BeautifulSoup

from hfr_core import HfrError
from hfr_core.datasets.tables import format_csv, read_table
from hfr_core.evaluation.record import load_record
from hfr_core.evaluation.reporting.model_card import render_card
from hfr_core.evaluation.reporting.report import write_report
from tests.support.commands import HfrCommand
from tests.support.paths import ROOT
from tests.support.settings import SMALL_BOVW_FLAGS

MARKUP_VALUES = ["=1+1", "<script>document.title='run'</script>", r"50% & $x_1 \input{a} #^~", "[1]"]


@pytest.fixture(scope="module")
def hfr(tmp_path_factory):
    return HfrCommand(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def table(manifest, hfr):
    """Only photos state their subject's site. One probe's landmarks are off its image."""
    rows = [row for _, row in read_table(manifest, ["path"])]
    for row in rows:
        row["path"] = str(manifest.parent / row["path"])
        row["Site"] = MARKUP_VALUES[int(row["subject"][-2:]) % 4] * (row["modality"] == "photo")
    rows[-1]["mouth_y"] = 9000
    (hfr.workspace / "faces.csv").write_text(format_csv(list(rows[0]), (row.values() for row in rows)))
    return hfr.workspace / "faces.csv"


@pytest.fixture(scope="module")
def model(hfr, table):
    hfr("train", table, "--out", hfr.workspace / "my_model", *SMALL_BOVW_FLAGS)
    return hfr.workspace / "my_model"


@pytest.fixture(scope="module")
def plain(hfr, table, model):
    return hfr.run_json("evaluate", table, "--model", model, "--out", hfr.workspace / "plain")


@pytest.fixture(scope="module")
def full(hfr, table, model, plain):
    options = ("--warp", 0.1, "--by", "Site", "--by", "modality", "--faces", "--against", plain["report_folder"])
    return hfr.run_json("evaluate", table, "--model", model, "--out", hfr.workspace / "full", *options)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_default_report_has_gallery_size_and_no_face(hfr, plain):
    directory = hfr.workspace / "plain"
    page = BeautifulSoup((directory / "report.html").read_text(), "html.parser")
    assert (len(page("svg")), page("img"), page("image")) == (3, [], [])
    assert {file.stem for file in directory.glob("*.png")} == {"cmc", "roc", "det"}
    assert "landmarks lie outside" in page.text
    for name in ("report.html", "rates.csv", "rates.tex", "folds.csv", "det.svg"):
        assert "Synthetic faces: 36 probes, gallery of 12" in (directory / name).read_text()
    rates = {row["Measure"]: row["Rate"] for row in read_csv_rows(directory / "rates.csv")}
    assert (float(rates["Rank-1"]), rates["VR at FAR 0.1%"]) == (plain["metrics"]["rank_1"], "not measurable")
    assert ("Rank-10" in rates, "Rank-20" in rates) == (True, False)


def test_comparison_and_breakdown_agree_with_rates(plain, full):
    comparison, sites = full["comparison"], full["breakdown"]["site"]["groups"]
    assert (comparison["metrics"], comparison["names"]) == (plain["metrics"], ["my_model", "my_model, undistorted"])
    assert comparison["differences"]["mrr"] == pytest.approx(full["metrics"]["mrr"] - plain["metrics"]["mrr"])
    assert comparison["differences"]["mrr"] < 0
    assert {site: counts["probes"] for site, counts in sites.items()} == dict(
        zip(MARKUP_VALUES, (12, 9, 6, 9), strict=True)
    )
    for breakdown in full["breakdown"].values():
        rejected = sum(counts["false_rejects"] for counts in breakdown["groups"].values())
        assert 1 - rejected / 36 == pytest.approx(full["metrics"]["vr_at_far_0.01"])


def test_user_text_is_escaped_in_browser_and_spreadsheet(hfr, full, program, tmp_path):
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update"
    command = [program("chromium"), *flags.split(), f"--user-data-dir={tmp_path}", "--dump-dom"]
    process = subprocess.run([*command, (hfr.workspace / "full/report.html").as_uri()], capture_output=True, timeout=60)
    page = BeautifulSoup(process.stdout, "html.parser")
    assert (page.title.text, page("script"), page("link")) == ("Evaluation of my_model", [], [])
    assert set(MARKUP_VALUES) <= {cell.text for cell in page("th")}
    assert [tag["src"][:15] for tag in page(src=True)] == ["data:image/png;"] * 2
    assert "'=1+1" in {row["site"] for row in read_csv_rows(hfr.workspace / "full/by-site.csv")}


def test_tables_and_plots_compile_in_latex(hfr, full, program, tmp_path):
    parts = [rf"\input{{{name}}}" for name in full["files"] if name.endswith(".tex")] + [r"\includegraphics{det.pdf}"]
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}%s\end{document}"
    (tmp_path / "paper.tex").write_text(document % "".join(parts))
    env = {**os.environ, "TEXINPUTS": f"{hfr.workspace / 'full'}:", "TEXMFVAR": str(tmp_path)}
    command = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (len(parts), process.returncode) == (7, 0), process.stdout


def test_report_is_rebuilt_from_scores_and_deletes_only_own_stale_files(hfr, plain, full, tmp_path):
    directory = shutil.copytree(full["report_folder"], tmp_path / "copy")
    again = hfr.run_json("report", directory, "--against", plain["report_folder"])
    assert again == full | {"report_folder": str(directory)}
    assert (directory / "report.html").read_text() == (hfr.workspace / "full/report.html").read_text()
    (tmp_path / "folds.csv").touch()
    with pytest.raises(HfrError, match=r"folds\.csv is not part of a report"):
        write_report(tmp_path, load_record(directory))
    (directory / "by-hand.csv").touch()
    write_report(directory, load_record(hfr.workspace / "plain"))
    assert {file.name for file in directory.iterdir()} - {
        file.name for file in (hfr.workspace / "plain").iterdir()
    } == {"by-hand.csv"}


def test_format_1_report_opens_and_damaged_report_is_rejected(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/report-0.2.0", tmp_path / "report")  # of synthetic faces
    stored = json.loads((directory / "report.json").read_text())
    report = write_report(directory, load_record(directory)).model_dump(mode="json")
    assert {name: report["metrics"][name] for name in stored["metrics"]} == pytest.approx(stored["metrics"])
    assert (report["caption"], report["folds"][0]["settings"]) == (stored["caption"], stored["folds"][0]["settings"])
    (directory / "scores.npz").write_bytes(b"PK\3\4")
    with pytest.raises(HfrError, match="damaged"):
        load_record(directory)
    (directory / "report.json").write_text('{"format": 99}')
    with pytest.raises(HfrError, match="upgrade"):
        load_record(directory)


def test_train_option_with_unmated_probes(hfr, table, manifest, plain, tmp_path):
    options = ("--train", table, "--unmated", 0.4, "--out", tmp_path, *SMALL_BOVW_FLAGS)
    error_message = hfr("evaluate", manifest, *options, "--against", plain["report_folder"], status=1).stderr
    assert "needs two tests on the same subjects" in error_message
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["folds"][0]["matcher"] == plain["folds"][0]["matcher"]
    assert report["caption"] == "Synthetic faces: 21 probes and 15 without a mate, gallery of 7"
    assert np.load(tmp_path / "scores.npz")["1/unmated_values"].shape == (15, 7)
    assert "fnir_at_fpir_0.1" in report["metrics"].keys() - {"fnir_at_fpir_0.01"}
    assert float(read_csv_rows(tmp_path / "open-set.csv")[-1]["fnir"]) == pytest.approx(1 - report["metrics"]["rank_1"])


def test_card_states_data_accuracy_and_limits_without_subject_ids(model, plain, matcher):
    card = (model / "card.md").read_text()
    assert "90 synthetic images of 18 subjects" in card
    assert "Modalities seen: nir, photo, sketch" in card
    assert f"| Rank-1 | {plain['metrics']['rank_1']:.1%} |" in card
    assert ("gallery of 12" in card, "mean nothing" in card, "synthetic-00" in card) == (True, True, False)
    marked_up = replace(matcher, training=matcher.training.model_copy(update={"modalities": ["<b>x\n# y"]}))
    assert r"\<b\>x # y" in render_card(marked_up)
    assert "Not measured" in render_card(matcher)
