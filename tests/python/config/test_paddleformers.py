"""`burnish train`, with configs in the form of PaddleFormers' guides."""

import json
import shutil

import oracle
import pytest
import yaml
from megatron_files import write_megatron
from safetensors.torch import load_file

from burnish.cli.parser import parse
from burnish.errors import InputError

GUIDE = {
    "train_dataset_type": "erniekit", "eval_dataset_type": "erniekit",
    "train_dataset_path": "a.jsonl", "train_dataset_prob": "1.0",
    "eval_dataset_path": "b.jsonl", "eval_dataset_prob": "1.0",
    "max_seq_len": 128, "packing": True, "mix_strategy": "concat",
    "model_name_or_path": "model", "_attn_implementation": "flashmask",
    "stage": "SFT", "fine_tuning": "full", "seed": 23, "do_train": True, "do_eval": True,
    "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 4, "warmup_steps": 2, "learning_rate": "1e-3",
    "num_train_epochs": 3, "max_steps": 4, "evaluation_strategy": "steps", "save_strategy": "steps",
    "eval_steps": 2, "save_steps": 2, "logging_steps": 1, "eval_accumulation_steps": 16,
    "logging_dir": "log", "output_dir": "out", "disable_tqdm": True,
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "sharding": "stage2",
    "recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1,
    "bf16": True, "fp16_opt_level": "O2",
    "save_checkpoint_format": "flex_checkpoint", "load_checkpoint_format": "flex_checkpoint",
}  # fmt: skip
SAME = """--model_name_or_path model --dataset_name a.jsonl --output_dir same --max_length 128
    --seed 23 --per_device_train_batch_size 4 --warmup_steps 2 --learning_rate 1e-3 --max_steps 4"""
LORA = "--use_peft --lora_r 8 --lora_alpha 16 --lora_dropout 0 --lora_target_modules all-linear"
ROWS = {
    "SFT": lambda n: {"src": [f"{n}?", "Sure?"], "tgt": [str(n), "Yes"], "label": [n % 2, 1]},
    "PT": lambda n: {"text": [f"{n} and {n} " * 9]},
    "DPO": lambda n: {"src": [f"{n}?"], "tgt": [], "response": [["a"], ["b" * n]], "sort": [1, 0]},
}


@pytest.fixture
def config(tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model(), tmp_path / "model")
    monkeypatch.chdir(tmp_path)

    def write(**changes):
        fields = {key: value for key, value in (GUIDE | changes).items() if value is not None}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
        for name, numbers in {"a": range(1, 20), "b": range(20, 24)}.items():
            rows = map(ROWS.get(fields["stage"], ROWS["SFT"]), numbers)
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "run.yaml"

    return write


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("stage", "same"),
    [("SFT", "sft --packing --assistant_only_loss"), ("PT", "pretrain"), ("DPO", "dpo")],
)
def test_each_guide_config_trains_as_the_matching_command(
    config, burnish, tmp_path, stage, same, lora
):
    more = {"fine_tuning": "lora", "lora": True, "lora_rank": 8} if lora else {}
    _, err = burnish("train", config(stage=stage, **more))
    assert "no effect from _attn_implementation" in err and "eval_loss" in err
    assert list(tmp_path.glob("log/events.out.tfevents.*"))
    burnish(*same.split(), *SAME.split(), *LORA.split() * lora)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    oracle.assert_same_bits(load_file(f"out/{name}"), load_file(f"same/{name}"))


def test_sources_are_mixed_and_a_second_run_resumes(config, burnish):
    file = config(
        train_dataset_path="a.jsonl, b.jsonl",
        train_dataset_prob="0.5,0.5",
        mix_strategy="interleave_over",
        eval_dataset_path="a.jsonl,b.jsonl",
    )
    _, err = burnish("train", file)
    assert "b: 19 examples" in err and "eval_b_loss" in err
    _, err = burnish("train", file, "max_steps=6")
    assert "after step 4" in err


def test_offline_pretraining_data(config, burnish):
    for prefix in "xy":
        write_megatron(prefix, [[n, n + 1] * 9 + [258] for n in range(40)])
    file = config(
        stage="PT",
        dataset_type="pretrain",
        input_dir="3 x 1 y",
        split="9,1",
        train_dataset_path=None,
        train_dataset_prob=None,
        eval_dataset_path=None,
    )
    _, err = burnish("train", file, "continue_training=false")
    assert "x: 108 examples, 75.0% of the tokens" in err and "eval y: 4 examples" in err
    assert "randomly initialized" in err


@pytest.mark.parametrize(
    ("changes", "name", "value"),
    [
        ({"learning_rate": None}, "learning_rate", 5e-5),
        ({"max_seq_len": None}, "max_length", None),
        ({"max_seq_len": None}, "packing_length", 4096),
        ({"do_eval": False}, "eval_strategy", "no"),
        ({}, "truncation_mode", "drop"),
        (
            {"recompute": True, "recompute_granularity": None, "tensor_parallel_degree": -1},
            "gradient_checkpointing",
            True,
        ),
        ({"lora": True, "rslora": True}, "lora_alpha", 4),
        ({"lora": True, "lora_rank": 4, "lora_alpha": 5}, "lora_alpha", 5),
        ({"lr_scheduler_type": "cosine", "min_lr": 1e-6}, "lr_scheduler_kwargs", {"min_lr": 1e-6}),
        ({"ckpt_quant_stage": "O1"}, "checkpoint_quantization", "int8"),
        ({"stage": "PT", "use_global_causal_attn": True}, "packing_strategy", "wrapped"),
        ({"stage": "DPO", "loss_type": "or"}, "loss_type", ["orpo"]),
        ({"stage": "DPO", "sft_loss_ratio": 0.5}, "loss_weights", [1, 0.5]),
        ({"memory_mode": "lean"}, "memory_mode", "lean"),
    ],
)
def test_keys_and_defaults(config, changes, name, value):
    assert getattr(parse(["train", config(**changes)])[1], name) == value


def test_overrides_win_and_stay_as_typed(config):
    _, options, as_json = parse(
        ["train", config(), "output_dir=2026-01-01", "max_seq_len=64", "--json", "bf16=false"]
    )
    assert (options.output_dir, options.max_length, options.bf16, as_json) == (
        "2026-01-01",
        64,
        False,
        True,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stage": "RM"}, r"run.yaml, line \d+: the stage is not supported"),
        ({"max_seq_lem": 5}, r"run.yaml, line \d+: unknown option 'max_seq_lem'"),
        ({"max_seq_len": "long"}, r"run.yaml, line 7: max_length must be"),
        ({"train_dataset_prob": "0.5,0.5"}, "1 sources and 2 weights"),
        ({"train_dataset_path": None, "train_dataset_prob": None}, "needs train_dataset_path"),
        ({"num_nextn_predict_layers": 2}, "num_nextn_predict_layers must be 0"),
        ({"use_global_causal_attn": True}, "needs the stage PT"),
        ({"download_hub": "aistudio"}, "name the folder"),
    ],
)
def test_unsupported_settings_are_rejected(config, changes, message):
    with pytest.raises(InputError, match=message):
        parse(["train", config(**changes)])


def test_burnishs_own_sources_keep_their_mixing_and_evaluation(config):
    theirs = dict.fromkeys(["train_dataset_path", "train_dataset_prob", "eval_dataset_path"])
    file = config(**theirs, do_eval=None, datasets=["one", "two"], mix_strategy="interleave_under")
    options = parse(["train", file])[1]
    assert (options.mix_strategy, options.eval_strategy) == ("interleave_under", "steps")


@pytest.mark.parametrize(
    ("missing", "ignored"),
    [("evaluation_strategy", "eval_dataset_path"), ("eval_dataset_path", "evaluation_strategy")],
)
def test_an_incomplete_evaluation_request_gets_a_notice(config, burnish, missing, ignored):
    _, err = burnish("train", config(do_eval=None, **{missing: None}))
    assert f"no effect from {ignored}:" in err
