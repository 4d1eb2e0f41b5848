"""The notebook that takes AlBERTo's steps through the Python API."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "alberto.ipynb"

_MISTAKE = "prepare(PrepareOptions(input=['missing.csv'], output='nowhere'))"


def test_it_is_stored_without_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.extended
def test_it_runs_and_reads_well(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    mistake = nbformat.v4.new_code_cell(_MISTAKE, metadata={"tags": ["raises-exception"]})
    notebook.cells.append(mistake)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    config = json.loads((tmp_path / "alberto" / "exported" / "config.json").read_text())
    assert sorted(config["label2id"]) == ["negative", "neutral", "positive"]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(output.get("text", "") for output in outputs)
    print(shown)
    assert "<hashtag> buongiorno italia </hashtag>" in shown
    assert "Warning" not in shown and "\r" not in shown and shown.count("\n") < 120
    (line,) = mistake.outputs[-1].traceback
    assert line.startswith("UserError: ") and "missing.csv" in line
