"""Warnings stand out and are repeated, and no state of the terminal stops a command."""

import io
import json
import os
import pty
import subprocess
import sys
from statistics import fmean

import pytest

from burnish import SFTConfig, SFTTrainer, console

ROWS = [{"text": f"caf\u00e9 \u4e16 {n % 7}"} for n in range(8)]  # one is a duplicate


@pytest.fixture
def line(tiny_model, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    argv = ["--model_name_or_path", tiny_model(), "--dataset_name", data, "--max_steps", 3]
    return list(map(str, [*argv, "--logging_steps", 1, "--output_dir", tmp_path / "out"]))


def logged_losses(folder):
    return [
        json.loads(text)["loss"] for text in (folder / "metrics.jsonl").read_text().splitlines()
    ]


def test_a_run_ends_with_its_warnings_and_then_its_final_loss(burnish, line, tmp_path):
    during, repeated = burnish("sft", *line)[1].split("warnings, repeated from above:\n")
    warnings = [text[9:] for text in during.splitlines() if text.startswith("warning: ")]
    assert any("repeats an earlier example" in warning for warning in warnings)
    *listed, last = repeated.splitlines()
    assert listed == [f"  - {warning}" for warning in warnings]
    assert "saved: " in during
    losses = logged_losses(tmp_path / "out")
    assert last == f"done: 3 steps, final loss {losses[-1]:.4g}, mean loss {fmean(losses):.4g}"


def test_a_command_does_not_repeat_warnings_from_before_it(burnish, line):
    console.warn("from an earlier export")
    assert "from an earlier export" not in burnish("sft", *line)[1]


def test_each_trainer_repeats_only_its_own_warnings(tiny_model, tmp_path, capsys):
    def trainer(name, rows):
        args = SFTConfig(output_dir=str(tmp_path / name), max_steps=1)
        return SFTTrainer(str(tiny_model()), args, train_dataset=rows)

    def summary(trainer):
        capsys.readouterr()
        trainer.train()
        return capsys.readouterr().err.partition("warnings, repeated from above:")[2]

    console.warn("from an earlier export")
    clean, duplicated, last = trainer("a", ROWS[:7]), trainer("b", ROWS), trainer("c", ROWS[:7])
    duplicated.evaluate(ROWS[:2])
    assert summary(clean) == ""
    repeated = summary(duplicated)
    assert "repeats an earlier example" in repeated and "is also trained on" in repeated
    assert summary(last) == ""


def test_the_final_loss_is_the_last_logged_or_else_the_last_steps(burnish, line, tmp_path):
    def last_line(logging_steps):
        out = tmp_path / str(logging_steps)
        argv = [
            *line,
            "--learning_rate=0.01",
            "--logging_steps",
            logging_steps,
            "--output_dir",
            out,
        ]
        return burnish("sft", *argv)[1].splitlines()[-1], logged_losses(out)

    each_step = last_line(1)[1]
    assert f"final loss {each_step[-1]:.4g}," in last_line(2)[0]
    text, (logged,) = last_line(3)
    assert f"final loss {logged:.4g}," in text and logged != pytest.approx(each_step[-1], abs=0.01)


def test_only_warnings_are_highlighted_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    console.note("plain")
    console.warn("look\x1b[2J")
    assert terminal.getvalue() == "note: plain\n\x1b[1;33mwarning: look\\x1b[2J\x1b[0m\n"


@pytest.mark.parametrize("kind", [os.pipe, pty.openpty])
def test_a_run_survives_a_broken_output_pipe(line, tmp_path, kind):
    reader, writer = kind()
    command = [sys.executable, "-m", "burnish", "sft", *line, "--json"]
    child = subprocess.Popen(command, stdout=writer, stderr=writer)
    os.close(writer)
    os.read(reader, 1)
    os.close(reader)
    assert child.wait() == 0
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_closed_pipe_does_not_change_the_status_of_an_early_exit():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "burnish", "--version"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    assert subprocess.run(command, stdout=writer, env=buffered, check=False).returncode == 0
    os.close(writer)


def test_a_result_that_cannot_be_written_is_a_failure(burnish, monkeypatch):
    from burnish.cli.main import main

    with open("/dev/full", "w") as full:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdout", full)
        assert main(["models", "--json"]) == 1
        with open(os.devnull, "w") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), full.fileno())


def test_inspect_writes_to_an_ascii_terminal(line, monkeypatch):
    from burnish.cli.main import main

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    assert main(["inspect", *line]) == 0
    assert b"c[[af\\xe9 \\u4e16" in raw.getvalue()
