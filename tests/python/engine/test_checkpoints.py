"""A resumed run equals an uninterrupted one, and a damaged checkpoint is never trusted."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import oracle
import pytest
from safetensors.torch import load_file

from burnish._native import engine
from burnish.errors import InputError, RunError

ROWS = oracle.random_rows([9, 14, 3, 22, 35, 12, 20, 6, 17, 28])
OPTIONS = {
    "per_device_train_batch_size": 2,
    "num_train_epochs": 3,
    "learning_rate": 1e-2,
    "warmup_steps": 4,
    "weight_decay": 0.1,
}
SETUPS = {
    "full": ("gpt2", {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}, None),
    "lora": ("llama", {}, {"target_modules": "all-linear", "lora_dropout": 0.1}),
}
FILES = ["model.safetensors", "optimizer.safetensors", "burnish_state.json"]
RESUME = {"resume_from_checkpoint": "true"}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint-v1"


@pytest.fixture
def run(tiny_model, tmp_path):
    """Starts from the base model, as a new process would, and trains into tmp_path / `folder`."""

    def run(folder="out", setup="full", dtype="float32", rows=ROWS, **options):
        name, changes, lora = SETUPS[setup]
        model = oracle.load(tiny_model(name, **changes), dtype, lora)
        result = oracle.train(model, oracle.dataset(rows), tmp_path / folder, **OPTIONS | options)
        return {**result, "weights": model.state_dict()}

    return run


def curve(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    keys = ("step", "loss", "grad_norm", "learning_rate", "num_tokens", "epoch")
    return [[line[key] for key in keys] for line in lines]


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def shorten(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    """In the middle of the tensors, or in a digit of the state."""
    content = bytearray(path.read_bytes())
    is_state = path.suffix == ".json"
    content[content.index(b'"step": ') + 8 if is_state else len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_state(path, **changes):
    """Edits burnish_state.json, and keeps its own checksum valid."""
    oracle.edit_json(path, remove=["state_crc32"], **changes)
    compact = json.dumps(json.loads(path.read_text()), separators=(",", ":"))
    oracle.edit_json(path, state_crc32=zlib.crc32(compact.encode()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("stop", [2, 5, 7], ids=["in-warm-up", "between-epochs", "mid-epoch"])
def test_resuming_gives_the_same_bits(run, tmp_path, setup, dtype, stop):
    same = {"setup": setup, "dtype": dtype, "save_dtype": dtype}
    whole = run("whole", **same)
    stopped = run(stop_at=stop, **same)
    assert (stopped["finished"], stopped["global_step"]) == (0, stop)
    assert not list((tmp_path / "out").glob("*.safetensors"))
    resumed = run(**RESUME, **same)
    assert [line["step"] for line in resumed["log"]] == list(range(stop + 1, 16))
    oracle.assert_same_bits(resumed["weights"], whole["weights"])
    # The curve includes each step's learning rate and, through its token count, its rows.
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")


LOW_PRECISION = [
    {"memory_mode": "lean"},
    {"optim": "adamw_8bit", "offload_optimizer": "disk", "max_shard_size": "20KB"},
    {"optim": "muon", "grad_accum_dtype": "bf16", "fp8": "hybrid"},
    {"dtype": "float16", "initial_scale_power": 24, "loss_scale_window": 2},
]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("options", LOW_PRECISION, ids=str)
def test_resuming_gives_the_same_bits_in_every_precision(run, tmp_path, setup, options):
    same = {"setup": setup, "dtype": "bfloat16", "micro_batch_tokens": 16, **options}
    whole = run("whole", save_steps=7, **same)
    resumed = run(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-7"), **same)
    oracle.assert_same_bits(resumed["weights"], whole["weights"])
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")[7:]


def test_a_checkpoint_converts_between_32_and_8_bit_adam_but_not_to_muon(run):
    whole = run("whole")
    run(stop_at=5, optim="adamw_8bit")
    run(stop_at=10, **RESUME)
    resumed = run(optim="adamw_8bit", **RESUME)
    assert any("fp32, and is now 8-bit" in notice for notice in resumed["notices"])
    assert resumed["log"][-1]["loss"] == pytest.approx(whole["log"][-1]["loss"], rel=0.01)
    with pytest.raises(InputError, match="AdamW, and is now Muon"):
        run(optim="muon", **RESUME)


def test_resuming_between_log_lines_keeps_the_running_mean(run, tmp_path):
    run("whole", logging_steps=5)
    run(logging_steps=5, stop_at=7)
    run(logging_steps=5, **RESUME)
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")


def test_a_named_checkpoint_resumes_into_another_folder(run, tmp_path):
    whole = run(save_steps=6)
    resumed = run("other", resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-6"))
    assert resumed["log"][0]["step"] == 7
    oracle.assert_same_bits(resumed["weights"], whole["weights"])


@pytest.mark.parametrize("damage", [shorten, Path.unlink, flip_a_bit])
@pytest.mark.parametrize("file", FILES)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, tmp_path, file, damage):
    whole = run("whole")
    run(save_steps=4, stop_at=8)
    newest = tmp_path / "out" / "checkpoint-8"
    damage(newest / file)
    with pytest.raises(InputError, match=file):
        run("other", resume_from_checkpoint=str(newest))
    resumed = run(save_steps=4, **RESUME)
    assert resumed["log"][0]["step"] == 5
    assert any("checkpoint-8" in notice and file in notice for notice in resumed["notices"])
    oracle.assert_same_bits(resumed["weights"], whole["weights"])
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")


KILLED_RUN = """
import json, os, signal, sys, threading, torch
from burnish._native import engine

model, out, options = sys.argv[1:]
tokens = torch.arange(40, dtype=torch.int32)
data = engine.Dataset(tokens, tokens, torch.arange(0, 41, 4), torch.arange(10), "row ")

def die_while_saving():
    while not os.path.exists(f"{out}/.checkpoint-4.partial"):
        pass
    os.kill(os.getpid(), signal.SIGKILL)

threading.Thread(target=die_while_saving, daemon=True).start()
# Each small file is synced, so the save lasts long enough to be caught.
files = {f"note-{number}": b"" for number in range(300)}
engine.Trainer(engine.Model(model), data, None, options, files).train()
"""


def test_a_run_killed_during_its_second_save_resumes_from_the_first(tiny_model, tmp_path):
    out, options = tmp_path / "out", {**OPTIONS, "save_steps": 2}
    given = json.dumps({**options, "output_dir": str(out)})
    child = subprocess.run([sys.executable, "-c", KILLED_RUN, tiny_model(), out, given])
    assert child.returncode == -signal.SIGKILL
    assert checkpoints(out) == [2]

    data = oracle.dataset([(list(range(n, n + 4)),) * 2 for n in range(0, 40, 4)])
    resumed, whole = oracle.load(tiny_model()), oracle.load(tiny_model())
    assert oracle.train(resumed, data, out, **options, **RESUME)["log"][0]["step"] == 3
    oracle.train(whole, data, tmp_path / "whole", **options)
    oracle.assert_same_bits(resumed.state_dict(), whole.state_dict())
    assert not list(out.glob(".*"))


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(run, tmp_path):
    run(save_steps=4, stop_at=12)
    back = run(resume_from_checkpoint=str(tmp_path / "out/checkpoint-4"), stop_at=8)
    assert any("superseded-checkpoint-12" in notice for notice in back["notices"])
    assert (tmp_path / "out/superseded-checkpoint-8/optimizer.safetensors").exists()
    assert run(**RESUME)["log"][0]["step"] == 9


def test_an_overwriting_run_that_fails_keeps_the_old_checkpoints(run, tmp_path):
    run(save_steps=4, stop_at=8)
    with pytest.raises(RunError, match="non-finite"):
        run(overwrite_output_dir=True, learning_rate=1e30, warmup_steps=0)
    assert checkpoints(tmp_path / "out") == [1]
    assert len(list((tmp_path / "out").glob("superseded-checkpoint-[48]"))) == 2


def test_overwriting_from_another_runs_checkpoint_keeps_nothing_of_the_old_run(run, tmp_path):
    run(seed=1)
    run("other", stop_at=3)
    source = str(tmp_path / "other/checkpoint-3")
    run(resume_from_checkpoint=source, overwrite_output_dir=True, stop_at=5)
    assert checkpoints(tmp_path / "out") == [5]
    assert [line[0] for line in curve(tmp_path / "out")] == [4, 5]


def test_a_failed_save_leaves_the_earlier_result_intact(tiny_model, tmp_path):
    oracle.load(tiny_model(), lora={"lora_alpha": 5}).save(str(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = oracle.load(tiny_model(), lora={"lora_alpha": 50, "r": 64})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # Room for the config alone.
    try:
        with pytest.raises(RunError, match="could not be written"):
            model.save(str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_half_written_folder_is_skipped(run, tmp_path):
    run(stop_at=4)
    partial = tmp_path / "out" / "checkpoint-12"
    partial.mkdir()
    (partial / "model.safetensors").write_bytes(b"\x10\x00")
    resumed = run(save_steps=4, save_total_limit=2, **RESUME)
    assert resumed["log"][0]["step"] == 5
    assert any("checkpoint-12" in notice for notice in resumed["notices"])
    assert all((partial / file).exists() for file in FILES)


def test_missing_state_is_an_error_and_not_a_fresh_start(run, tmp_path):
    with pytest.raises(InputError, match="checkpoint"):
        run(**RESUME)
    for first in (1, 3):
        assert (
            run("auto", stop_at=first + 1, resume_from_checkpoint="auto")["log"][0]["step"] == first
        )
    run(max_steps=4, save_steps=2, save_only_model=True)
    assert not (tmp_path / "out" / "checkpoint-2" / "optimizer.safetensors").exists()
    with pytest.raises(InputError, match=r"optimizer|save_only_model"):
        run("other", resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))


@pytest.mark.parametrize(
    "change",
    [{"rows": ROWS[::-1]}, {"per_device_train_batch_size": 3}, {"seed": 1}, {"setup": "lora"}],
    ids=lambda change: next(iter(change)),
)
def test_a_different_run_cannot_take_over_a_checkpoint(run, change):
    """Rows would repeat or vanish."""
    run(stop_at=7)
    with pytest.raises(InputError, match="checkpoint-7"):
        run(**RESUME, **change)


def test_a_changed_setting_is_shown_by_its_label_and_stored_under_its_key(run, tmp_path):
    run(stop_at=2)
    state = json.loads((tmp_path / "out/checkpoint-2/burnish_state.json").read_text())
    assert state["fixed"]["the number of rows in an update"] == "2"
    with pytest.raises(InputError, match="the global batch size was 2, and is now 3"):
        run(**RESUME, per_device_train_batch_size=3)
    notices = run(**RESUME, dtype="bfloat16")["notices"]
    assert any("the compute dtype was float32, and is now bfloat16" in text for text in notices)


def test_an_adapters_checkpoint_holds_only_what_trains(run, tiny_model, tmp_path):
    weights = run(setup="lora", stop_at=2)["weights"]
    trained = {name: value for name, value in weights.items() if "lora_" in name}
    folder = tmp_path / "out" / "checkpoint-2"
    oracle.assert_same_bits(load_file(folder / "adapter_model.safetensors"), trained)
    stored = [value for path in folder.glob("*.safetensors") for value in load_file(path).values()]
    # The adapter, and Adam's two moments.
    assert sum(t.numel() for t in stored) == 3 * sum(t.numel() for t in trained.values())

    other_base = oracle.load(tiny_model("llama-biases"), lora=SETUPS["lora"][2])
    with pytest.raises(InputError, match="model"):
        oracle.train(other_base, oracle.dataset(ROWS), tmp_path / "out", **OPTIONS, **RESUME)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_steps": 4}, [4, 8, 12, 15]),
        ({"save_steps": 0.4}, [6, 12, 15]),
        ({"save_steps": 4, "save_total_limit": 2}, [12, 15]),
        ({"save_strategy": "epoch"}, [5, 10, 15]),
        ({"save_strategy": "no", "save_steps": 4}, []),
    ],
    ids=str,
)
def test_checkpoints_fall_where_transformers_puts_them(run, tmp_path, options, kept):
    run(**options)
    assert checkpoints(tmp_path / "out") == kept


def test_transformers_loads_a_checkpoint(run, tmp_path):
    weights = run(dtype="bfloat16", stop_at=3)["weights"]
    loaded = oracle.reference(tmp_path / "out" / "checkpoint-3")
    oracle.assert_same_bits(dict(loaded.named_parameters()), weights)


@pytest.mark.parametrize("stop", [3, None], ids=["checkpoint", "finished"])
def test_earlier_work_is_overwritten_only_when_asked(run, tmp_path, stop):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    run(stop_at=stop)
    before = contents()
    with pytest.raises(InputError, match="overwrite_output_dir"):
        run(seed=1)
    assert contents() == before
    run(seed=1, overwrite_output_dir=True, stop_at=2)
    # The earlier run's higher-numbered checkpoint must not be taken for this run's.
    assert run(seed=1, overwrite_output_dir=True, **RESUME)["log"][0]["step"] == 3


def test_another_runs_checkpoint_does_not_overwrite_a_finished_model(run, tmp_path):
    run(seed=1)
    run("other", stop_at=3)
    with pytest.raises(InputError, match="overwrite_output_dir"):
        run(resume_from_checkpoint=str(tmp_path / "other" / "checkpoint-3"))


def test_a_folder_that_cannot_be_written_is_rejected_before_training(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    options = json.dumps({"output_dir": str(tmp_path / "file" / "out")})
    with pytest.raises(InputError, match="file/out"):
        engine.Trainer(oracle.load(tiny_model()), oracle.dataset(ROWS), None, options)


def train_fixture(folder, **options):
    """The run whose step 3 is in tests/fixtures/checkpoint-v2."""
    task = json.loads((FIXTURE / "run.json").read_text())
    model = oracle.load(FIXTURE / "base")
    run = oracle.train(model, oracle.dataset(task["rows"]), folder, **task["options"], **options)
    return run["log"], model.state_dict()


def test_a_version_1_checkpoint_is_rejected_and_not_skipped(run, tmp_path):
    run(save_steps=2, stop_at=4)
    state = tmp_path / "out" / "checkpoint-4" / "burnish_state.json"
    oracle.edit_json(state, remove=["crc32", "state_crc32"], format_version=1)
    for resume in ("true", str(state.parent)):
        with pytest.raises(InputError, match=r"format_version.* 1\b.* is unknown"):
            run(resume_from_checkpoint=resume)
    assert checkpoints(tmp_path / "out") == [2, 4]


@pytest.mark.parametrize(("kind", "tolerance"), [("none", 1e-4), ("int8", 1e-3), ("int4", 0.05)])
def test_a_version_2_checkpoint_still_resumes(tmp_path, kind, tolerance):
    _, whole = train_fixture(tmp_path / "whole")
    start = FIXTURE.with_name("checkpoint-v2") / kind
    log, resumed = train_fixture(tmp_path / "out", resume_from_checkpoint=str(start))
    assert [line["step"] for line in log] == [4, 5, 6]
    oracle.assert_close(resumed, whole, tolerance)


def test_a_newer_format_is_rejected_and_not_skipped(run, tmp_path):
    run(save_steps=2, stop_at=4)
    state = tmp_path / "out" / "checkpoint-4" / "burnish_state.json"
    assert json.loads(state.read_text())["format_version"] == 2
    oracle.edit_json(state, format_version=3)  # So far, this is only a flipped bit.
    shutil.copytree(tmp_path / "out", tmp_path / "flipped")
    assert run("flipped", **RESUME)["log"][0]["step"] == 3
    edit_state(state)
    for resume in ("true", str(state.parent)):
        with pytest.raises(InputError, match=r"version.* 3\b"):
            run(resume_from_checkpoint=resume)
    assert checkpoints(tmp_path / "out") == [2, 4]


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    start = shutil.copytree(FIXTURE.with_name("checkpoint-v2") / "none", tmp_path / "start")
    (tmp_path / "other").write_bytes(b"abc")
    sizes = json.loads((start / "burnish_state.json").read_text())["files"]
    for name in ("../other", str(tmp_path / "other")):
        edit_state(start / "burnish_state.json", files=sizes | {name: 3})
        with pytest.raises(InputError, match="not a file of the same folder"):
            train_fixture(tmp_path / "out", resume_from_checkpoint=str(start))
