"""An output folder has one writer at a time, which never overwrites inputs or users' files."""

import json
import os
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import layouts
import oracle
import pytest
import tiny
from cluster import Failed

import burnish as package
from burnish import TrainerCallback
from burnish._native import engine
from burnish.errors import InputError, RunError

SFT = ["sft", "--model_name_or_path=base", "--dataset_name=rows.jsonl", "--output_dir=out"]
SFT += ["--max_steps=1"]
OVERWRITE = "--overwrite_output_dir"
OUT = Path("out")


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), "base")
    write_rows("rows.jsonl")


def write_rows(path, method="SFT"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in layouts.rows_for(method)))


def write_file(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def trainer(method="SFT", model="base", callback=None, **options):
    given = {"callbacks": [callback]} if callback else {}
    return layouts.make(method, model, "out", trainer=given, **{"max_steps": 2} | options)


class AfterStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **given):
        self.action(state.global_step, given["model"])


@contextmanager
def nothing_changes():
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    yield
    assert contents() == before


@contextmanager
def locked_by_other_thread(folder):
    with ThreadPoolExecutor(1) as other:
        lock = other.submit(engine.FolderLock, str(folder)).result()
        yield
        lock.release()


def test_every_writer_rejects_a_locked_folder(burnish):
    instance = trainer()
    recipe = {"merge_method": "linear", "models": [{"model": "base", "parameters": {"weight": 1}}]}
    writers = [
        *(instance.train, instance.save_model, lambda: instance.model.save_pretrained("link")),
        lambda: package.export("base", "out", overwrite_output_dir=True),
        lambda: package.merge(recipe, "out"),
    ]
    Path("link").symlink_to("out")
    with locked_by_other_thread("out"), nothing_changes():
        assert trainer().evaluate(layouts.rows_for("SFT"))["eval_loss"] > 0
        assert f"(process {os.getpid()} on " in burnish(*SFT, OVERWRITE, status=2)[1]
        for write in writers:
            with pytest.raises(InputError, match="is in use"):
                write()
    assert not OUT.exists()
    assert instance.train().global_step == 2


def test_a_run_locks_out_other_writers_but_not_its_own_callbacks():
    def action(step, model):
        model.save_pretrained("out")
        with ThreadPoolExecutor(1) as other, pytest.raises(InputError, match="is in use"):
            other.submit(engine.FolderLock, "out").result()
        steps.append(step)

    steps = []
    trainer(callback=AfterStep(action)).train()
    trainer(overwrite_output_dir=True).train()
    assert steps == [1, 2] and not list(OUT.glob(".*"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_holder_leaves_no_lock_even_if_its_forked_worker_lives_on(burnish):
    (ready, is_ready), (wait, go) = os.pipe(), os.pipe()
    if (holder := os.fork()) == 0:
        try:
            os.close(go)
            _lock = engine.FolderLock("out")
            if os.fork() == 0:
                os.write(is_ready, b".")
            os.read(wait, 1)
        finally:
            os._exit(0)
    os.close(is_ready)
    try:
        assert os.read(ready, 1)
        assert f"process {holder} " in burnish(*SFT, status=2)[1]
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
        assert (OUT / ".burnish-lock").exists()
        package.export("base", "out", check_tokens=0)
    finally:
        for end in (ready, wait, go):
            os.close(end)
    assert not list(OUT.glob(".*"))


def test_racing_writers_never_hold_the_lock_together():
    def race(_):
        for _ in range(1000):
            try:
                lock = engine.FolderLock("deep/out")
            except InputError as error:
                assert "is in use" in str(error)
                continue
            assert inside.acquire(blocking=False)
            os.sched_yield()
            inside.release()
            lock.release()

    inside = threading.Lock()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(4)))


def test_all_ranks_raise_the_same_output_dir_error(ranks, tmp_path):
    out, base = tmp_path / "out", str(tmp_path / "base")
    with locked_by_other_thread(out), pytest.raises(Failed, match="is in use"):
        ranks(2)(layouts.train, "SFT", base, out)
    write_file("out/metrics.jsonl")
    with pytest.raises(Failed, match="did not write"):
        ranks(2)(layouts.train, "SFT", base, out)
    assert len(ranks(2)(layouts.train, "SFT", base, out, overwrite_output_dir=True)[0]["log"]) == 3


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("SFT", name) for name in ("metrics.jsonl", "burnish_run.json", "burnish_trace.json")),
        *(("SFT", name) for name in ("tokenizer.json", "generation_config.json")),
        *(("SFT", name) for name in ("chat_template.jinja", "added_tokens.json")),
        ("SFT", "additional_chat_templates/tool_use.jinja"),
        ("DPO", "reference.cache"),
        ("GRPO", "completions.jsonl"),
    ],
)
def test_a_users_file_is_replaced_only_with_overwrite_output_dir(method, name):
    path, notes = write_file(OUT / name, '{"step": 1, "loss": 2}\n'), write_file("out/notes.txt")
    options = {"max_steps": 1, "profile": "trace" in name}
    with nothing_changes(), pytest.raises(InputError, match=f"{name}.*overwrite_output_dir"):
        trainer(method, **options).train()
    if not options["profile"]:
        trainer(method, overwrite_output_dir=True, **options).train()
        assert not path.exists() or b'"loss": 2}' not in path.read_bytes()
        assert notes.read_text() == "mine"


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_logs_of_a_run_with_no_saved_model_do_not_block_a_new_run(method):
    trainer(method, save_strategy="no", eval_strategy="steps", eval_on_start=True).train()
    for name in ("model.safetensors", "config.json"):
        (OUT / name).unlink()
    assert trainer(method).train().global_step == 2


def test_overwriting_a_log_does_not_write_through_its_link():
    OUT.mkdir()
    (OUT / "completions.jsonl").symlink_to(write_file("elsewhere.txt").absolute())
    trainer("GRPO", overwrite_output_dir=True).train()
    assert Path("elsewhere.txt").read_text() == "mine"


def _data(name="metrics.jsonl"):
    write_rows(OUT / name)
    return [f"--dataset_name={OUT / name}"]


def _linked_data(link):
    OUT.mkdir()
    link(Path("rows.jsonl").absolute(), OUT / "metrics.jsonl")
    return []


def _link_to_data():
    _data()
    Path("link.jsonl").symlink_to("out/metrics.jsonl")
    return ["--dataset_name=link.jsonl"]


def _base(folder):
    shutil.copytree("base", folder)
    return [f"--model_name_or_path={folder}"]


INPUTS = {
    "data": _data,
    "data in a folder": lambda: [*_data(), "--dataset_name=out"],
    "data by a pattern": lambda: [*_data(), "--dataset_name=out/*.jsonl"],
    "data in a mixture": lambda: [
        *_data(),
        "--config",
        write_file("a.yaml", MIXTURE),
        "--dataset_name=",
    ],
    "held-out data": lambda: [_data()[0].replace("--", "--eval_"), "--eval_strategy=epoch"],
    "data in a checkpoint": lambda: _data("rows.jsonl") and _in_checkpoint(),
    "a symbolic link to the data": lambda: _linked_data(os.symlink),
    "a hard link to the data": lambda: _linked_data(os.link),
    "data behind a link": _link_to_data,
    "the config": lambda: ["--config", write_file("out/config.json", '{"seed": 1}')],
    "DeepSpeed's config": lambda: ["--deepspeed", write_file("out/config.json", "{}")],
    "a template": lambda: ["--chat_template_path", _template()],
    "the base": lambda: _base("out"),
    "the base in a checkpoint": lambda: _base("out/checkpoint-7"),
}
MIXTURE = "datasets: [{path: rows.jsonl}, {path: json, data_files: out/metrics.jsonl}]"


def _in_checkpoint():
    (OUT / "checkpoint-3").mkdir()
    return ["--dataset_name", (OUT / "rows.jsonl").rename(OUT / "checkpoint-3/rows.jsonl")]


def _template():
    return write_file("out/additional_chat_templates/mine.jinja", tiny.CHATML)


@pytest.mark.parametrize("kind", INPUTS)
def test_an_input_is_never_replaced(burnish, kind):
    argv = INPUTS[kind]()
    with nothing_changes():
        assert "an input" in burnish(*SFT, *argv, OVERWRITE, status=2)[1]


def test_the_reference_model_reward_source_and_loaded_base_are_protected(burnish):
    shutil.copytree("base", "out")
    write_rows("pairs.jsonl", "DPO")
    argv = ["dpo", *SFT[1:], "--dataset_name=pairs.jsonl", "--ref_model_name_or_path=out"]
    with nothing_changes():
        assert "is an input" in burnish(*argv, OVERWRITE, status=2)[1]
        with pytest.raises(InputError, match="is an input"):
            package.AutoModelForCausalLM.from_pretrained("out").save_pretrained(
                "out", overwrite=True
            )
    (OUT / "completions.jsonl").symlink_to(layouts.__file__)
    with pytest.raises(InputError, match=r"is an input, .*layouts\.py"):
        trainer("GRPO", overwrite_output_dir=True).train()


def test_inputs_that_are_not_overwritten_may_be_in_output_dir(burnish):
    argv = [*_data("train.jsonl"), "--config", write_file("out/run.yaml", "seed: 1")]
    burnish(*SFT, *argv, "--chat_template_path", write_file("out/chat_template.jinja", tiny.CHATML))
    assert (OUT / "model.safetensors").exists()


def test_an_export_keeps_its_template_and_its_data():
    shutil.copy("rows.jsonl", write_file("out/README.md"))
    for given in ({"chat_template_path": str(_template())}, {"dataset_name": "out/README.md"}):
        with nothing_changes(), pytest.raises(InputError, match="is an input"):
            package.export("base", "out", overwrite_output_dir=True, check_tokens=0, **given)


def test_saving_does_not_overwrite_files_added_by_the_user():
    instance = trainer(lora={})
    instance.train()
    instance.processing_class.save_pretrained("out")
    instance.save_model()
    shutil.copy("base/model.safetensors", OUT)
    write_file("other/generation_config.json")
    with nothing_changes():
        for folder in ("out", "other"):
            with pytest.raises(InputError, match="did not write"):
                instance.save_model(folder)
        with pytest.raises(InputError, match=r"model\.safetensors.*did not write"):
            trainer(lora={}, max_steps=3, resume_from_checkpoint=True).train()


def test_a_resumed_run_replaces_its_own_model_and_no_other():
    trainer(dtype="float32").train()
    assert trainer(max_steps=3, resume_from_checkpoint=True).train().global_step == 3
    shutil.copytree("base", "out", dirs_exist_ok=True)
    with nothing_changes(), pytest.raises(InputError, match=r"model\.safetensors.*did not write"):
        trainer(max_steps=4, resume_from_checkpoint=True).train()


def test_files_that_appear_during_a_run_are_renamed(capsys):
    def action(step, _):
        if step == 1:
            for name in ("tokenizer.json", "added_tokens.json", "checkpoint-2/scores.txt"):
                write_file(OUT / name)

    trainer(callback=AfterStep(action)).train()
    for name in ("tokenizer.json", "added_tokens.json", "checkpoint-2/scores.txt"):
        assert (OUT / f"superseded-{name}").read_text() == "mine"
    assert len(re.findall("warning: .* is now superseded-", capsys.readouterr().err)) == 3


def test_save_total_limit_removes_only_what_burnish_wrote():
    trainer(max_steps=5, save_steps=1, max_shard_size="100KB").train()
    scores = write_file("out/checkpoint-2/eval/scores.json")
    shutil.rmtree("out/checkpoint-1")
    theirs = write_file("out/checkpoint-1/optimizer.pt")
    Path("out/checkpoint-3").rename("archive")
    Path("out/checkpoint-3").symlink_to("../archive")
    options = {"max_steps": 7, "save_steps": 1, "save_total_limit": 1}
    trainer(model="out/checkpoint-5", resume_from_checkpoint=True, **options).train()
    assert sorted(path.name[-1] for path in OUT.glob("checkpoint-*")) == list("12357")
    assert [path for path in Path("out/checkpoint-2").rglob("*") if path.is_file()] == [scores]
    assert theirs.exists()
    assert all((OUT / f"checkpoint-{step}/burnish_state.json").exists() for step in (3, 5, 7))


def engine_run(folder="out", **options):
    data = oracle.dataset(oracle.random_rows([9, 14, 3, 22]))
    return oracle.train(oracle.load("base"), data, folder, per_device_train_batch_size=1, **options)


def test_a_run_that_would_fill_the_disk_is_rejected_before_its_first_step():
    with pytest.raises(InputError, match=r"1000000000 checkpoints.*save_total_limit"):
        engine_run(max_steps=10**9, save_steps=1)
    assert not OUT.exists()
    assert engine_run(max_steps=10**9, save_steps=1, save_total_limit=2, stop_at=1)["log"]


@pytest.mark.parametrize("seed", range(3))
def test_the_disk_check_counts_the_remaining_checkpoints_and_their_size(seed):
    rng = random.Random(seed)
    period, done, total = rng.randint(1, 4), rng.randint(1, 6), 10**9 - rng.randint(0, 9)
    engine_run(max_steps=total, save_strategy="no", stop_at=done)
    with pytest.raises(InputError) as error:
        engine_run(max_steps=total, save_steps=period, resume_from_checkpoint="true")
    count, size, unit = re.search(r"(\d+) checkpoints of ([\d.]+) (\w+)", str(error.value)).groups()
    assert int(count) == len(range(period, total, period)) + 1 - done // period
    written = sum(path.stat().st_size for path in OUT.glob("checkpoint-*/*"))
    assert float(size) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(written, rel=0.1)


def test_the_disk_check_allows_for_early_stopping():
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.0}
    assert trainer(max_steps=10**9, early_stopping_patience=2, **options).train().global_step == 3
    options |= {"early_stopping_patience": 10**9 - 2, "overwrite_output_dir": True}
    with pytest.raises(InputError, match="999999999 checkpoints"):
        trainer(max_steps=10**9, **options).train()


def test_the_disk_check_allows_for_an_upcast_final_model():
    def error_message(dtype):
        with pytest.raises(InputError, match="The run needs") as error:
            engine_run(max_steps=10**9, save_steps=1, save_dtype=dtype)
        return str(error.value)

    size = re.search(r"a final model of ([^,(]+), but", error_message("float32"))[1]
    assert re.search(rf"and {size} more .* float32.*--dtype float32", error_message("bfloat16"))


def test_a_run_with_no_gradient_says_how_to_start_again():
    def same(prompts, **_):
        return [0.0] * len(prompts)

    with pytest.raises(RunError, match="start again with overwrite_output_dir"):
        layouts.make("GRPO", "base", "out", trainer={"reward_funcs": same}, max_steps=1).train()
    assert trainer("GRPO", overwrite_output_dir=True).train().global_step == 2


def test_save_total_limit_uses_each_checkpoints_own_file_list():
    trainer(save_steps=1).train()
    state = json.loads(Path("out/checkpoint-1/burnish_state.json").read_text())
    assert "chat_template.jinja" in state["other_files"]
    oracle.edit_json(Path("base/tokenizer_config.json"), chat_template=tiny.CHATML)
    Path("base/chat_template.jinja").unlink()
    options = {"save_steps": 1, "save_total_limit": 1, "resume_from_checkpoint": True}
    trainer(max_steps=3, **options).train()
    mine = write_file("out/checkpoint-3/chat_template.jinja")
    trainer(max_steps=4, **options).train()
    assert sorted(path.name for path in OUT.glob("checkpoint-*")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]
    assert list(mine.parent.iterdir()) == [mine]


def test_a_final_model_that_cannot_be_saved_leaves_a_checkpoint():
    def action(*_):
        write_file("out/model.safetensors/in the way")

    with pytest.raises((RunError, RuntimeError), match=r"model\.safetensors"):
        trainer(callback=AfterStep(action), save_strategy="no").train()
    assert (OUT / "checkpoint-2/optimizer.safetensors").exists()
