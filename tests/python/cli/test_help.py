"""`--help`, of the program and of each command."""

import re
import shlex
import subprocess
import sys
from importlib import import_module

import pytest

from burnish.cli.commands import COMMANDS
from burnish.cli.parser import parse
from burnish.config.declaration import declarations
from burnish.errors import InputError


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            parse(line.split())
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return run


def listed_flags(text):
    return re.findall(r"^  --(\w+)", text, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_working_option_once_and_no_other(help_of, command):
    config, text = COMMANDS[command].options, help_of(f"{command} --help")
    flags = [flag for flag in listed_flags(text) if flag not in ("config", "json")]
    assert sorted(flags) == sorted(declarations(config).keys() - config.POSITIONAL.keys())
    assert flags[: len(config.COMMON.split())] == config.COMMON.split()
    assert "VALUE" not in text
    assert max(map(len, text.splitlines())) <= 100
    brief = help_of(f"{command} -h")
    assert len(brief.splitlines()) < 50
    assert {*config.REQUIRED} <= {*listed_flags(brief)}
    assert callable(import_module(f"burnish.cli.{COMMANDS[command].module}").run)


def test_help_has_groups_metavars_choices_and_defaults(help_of):
    text = " ".join(help_of("sft --help").split())
    in_order = [
        "burnish sft --model_name_or_path",
        "Common options: --model_name_or_path PATH",
        "--learning_rate FLOAT Peak learning rate [default: 2e-05]",
        "--lora_target_modules MODULES...",
        "--lora_modules_to_save MODULES...",
        "Optimizer: --lr_scheduler_type CHOICE Learning rate schedule [choices: linear, cosine,",
        "--save_strategy CHOICE When to save a checkpoint [choices: no, steps, epoch, best]",
        "Parallelism: --zero_stage INT",
    ]
    positions = [text.index(part) for part in in_order]
    assert positions == sorted(positions)


def test_the_main_help_names_every_command(help_of):
    listed = re.findall(r"^  (\w+)  ", help_of("--help"), re.MULTILINE)
    assert sorted(listed) == sorted({"train", *(name.split()[0] for name in COMMANDS)})


@pytest.mark.parametrize("command", ["", "plan", "train", *COMMANDS])
def test_every_example_parses(help_of, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "train_dataset_path" if command == "train" else "dataset_name"
    (tmp_path / "run.yaml").write_text(f"model_name_or_path: model\n{data}: rows.jsonl")
    text = help_of(f"{command} --help").replace("\\\n", "")
    examples = re.findall(r"^  burnish (.*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        _, options, _ = parse(shlex.split(example))
        assert options.notices() == [] or "--num_processes" in example


def test_help_loads_nothing_heavy():
    script = (
        "import contextlib, sys, burnish, burnish.cli.main\n"
        "burnish.SFTConfig(), burnish.GRPOConfig(), burnish.LoraConfig(), burnish.__all__\n"
        f"for words in {[name.split() for name in ['', 'plan', 'train', *COMMANDS]]}:\n"
        "    with contextlib.suppress(SystemExit): burnish.cli.main.main([*words, '--help'])\n"
        "assert not {'torch', 'transformers', 'numpy', 'rich', 'yaml'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--learning_rate" in done.stdout


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("sft --lr 1e-4", "nearest is 'learning_rate'"),
        ("sft --model foo", "nearest is 'model_name_or_path'"),
        ("sft --batch_size 1", "nearest is 'per_device_train_batch_size'"),
        ("sft run.yaml", "goes after --config"),
    ],
)
def test_a_common_slip_gets_the_option_that_was_meant(line, hint):
    with pytest.raises(InputError, match=hint):
        parse(line.split())


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        (["q_proj,v_proj"], ["q_proj", "v_proj"]),
        (["q_proj", "v_proj"], ["q_proj", "v_proj"]),
        ([r".*\.\d{1,2}\..*proj"], r".*\.\d{1,2}\..*proj"),
    ],
)
def test_target_modules_may_be_separated_by_commas(words, targets):
    line = "sft --model_name_or_path m --dataset_name d --use_peft --lora_target_modules"
    assert parse([*line.split(), *words])[1].peft_config()["target_modules"] == targets
