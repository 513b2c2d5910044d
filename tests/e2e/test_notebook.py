"""The example notebook, in a real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient

from tests.support.paths import ROOT


def test_quickstart_runs_and_displays_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert sum("Synthetic faces: 48 probes, gallery of 16" in page and "<img" in page for page in pages) == 2
    assert "The baseline is dense" in pages[-1]
