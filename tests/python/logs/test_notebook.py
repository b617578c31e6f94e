"""Training in a real Jupyter kernel."""

import json
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

SETUP = """
from burnish import SFTConfig, SFTTrainer
from burnish.logging import progress

def train(output_dir, **options):
    rows = [{"text": f"{n} and {n}"} for n in range(8)]
    args = SFTConfig(output_dir, max_steps=4, logging_steps=1, eval_strategy="steps", eval_steps=2,
                     **options)
    SFTTrainer(MODEL, args, train_dataset=rows, eval_dataset=[{"text": "nine"}]).train()
"""
CELLS = {
    "default": "train('default')",
    "plain": "train('plain', disable_tqdm=True)",
    "long": "progress._MAX_TABLE_ROWS = 2; train('long')",
}


class RecordingClient(NotebookClient):
    def process_message(self, message, cell, index):
        if message["msg_type"].endswith("display_data"):
            cell.metadata.setdefault("versions", []).append(message["content"]["data"]["text/html"])
        return super().process_message(message, cell, index)


@pytest.fixture(scope="module")
def notebook(tiny_model, tmp_path_factory):
    """The working folder, and each of CELLS after it has run."""
    folder = tmp_path_factory.mktemp("notebook")
    sources = [f"MODEL = {str(tiny_model())!r}{SETUP}", *CELLS.values()]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    config = Config({"KernelManager": {"transport": "ipc", "ip": str(folder / "k")}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        RecordingClient(book, config=config, resources={"metadata": {"path": folder}}).execute()
    return folder, dict(zip(CELLS, book.cells[1:], strict=True))


def parse(html):
    return ElementTree.fromstring(f"<body>{html.replace('&ensp;', ' ')}</body>")


def shown(cell):
    (output,) = (output for output in cell.outputs if output.output_type == "display_data")
    return parse(output.data["text/html"])


def table(page):
    return [[item.text for item in row] for row in page.iter("tr")]


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.output_type == "stream")


def test_a_bar_and_a_loss_table_are_updated_in_place(notebook):
    folder, cells = notebook
    cell = cells["default"]
    steps = [int(parse(html).find(".//progress").get("value")) for html in cell.metadata.versions]
    assert steps[:2] == [0, 1] and steps == sorted(steps)
    assert shown(cell).find(".//progress").attrib.items() >= {("value", "4"), ("max", "4")}
    expected = {step: [str(step), None, None] for step in range(1, 5)}
    for line in map(json.loads, (folder / "default/metrics.jsonl").read_text().splitlines()):
        column, name = (1, "loss") if "loss" in line else (2, "eval_loss")
        expected[line["step"]][column] = f"{line[name]:.4f}"
    header, *rows = (row[:3] for row in table(shown(cell)))
    assert header == ["Step", "Training Loss", "Validation Loss"]
    assert rows == list(expected.values())
    assert "step 1/4" not in printed(cell)
    assert printed(cell).splitlines()[-1].startswith("done: 4 steps, final loss ")


def test_disable_tqdm_gives_plain_lines(notebook):
    cell = notebook[1]["plain"]
    assert "versions" not in cell.metadata and "step 1/4" in printed(cell)


def test_a_long_table_keeps_the_latest_steps(notebook):
    page = shown(notebook[1]["long"])
    assert [row[0] for row in table(page)] == ["Step", "3", "4"]
    assert "metrics.jsonl" in page.find(".//caption").text
