"""Other tools' config files and launchers, translated into parallel layouts."""

import json
from pathlib import Path

import pytest
import trl

from burnish import SFTConfig
from burnish.cli.parser import parse
from burnish.config import launcher_env
from burnish.config.compat.accelerate import apply_accelerate
from burnish.config.compat.deepspeed import apply_deepspeed
from burnish.distributed.process_group import Job
from burnish.errors import InputError

TRL_FILES = Path(trl.__file__).parent / "accelerate_configs"


@pytest.fixture
def layout_on_8_ranks(monkeypatch):
    for name, value in {"WORLD_SIZE": 8, "RANK": 0, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))

    def layout(args):
        apply_accelerate(args)
        apply_deepspeed(args)
        return str(Job().layout(args))

    return layout


@pytest.mark.parametrize(
    ("name", "stage"), [("zero1", 1), ("zero2", 2), ("zero3", 3), ("fsdp1", 3), ("fsdp2", 3)]
)
def test_trls_accelerate_files_and_their_names_agree(layout_on_8_ranks, name, stage):
    for given in (name, TRL_FILES / f"{name}.yaml"):
        assert (
            layout_on_8_ranks(SFTConfig(accelerate_config=given)) == f"data 8, ZeRO {stage} over 8"
        )


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, "data 8, ZeRO 1 over 8"),
        ({"optim": "muon"}, "data 8"),
        ({"fsdp": "hybrid_shard auto_wrap"}, "data 8, ZeRO 3 over 4"),
        ({"fsdp": ["shard_grad_op"]}, "data 8, ZeRO 2 over 8"),
        ({"accelerate_config": "zero3", "zero_stage": 2}, "data 8, ZeRO 2 over 8"),
        ({"deepspeed": {}}, "data 8"),
        (
            {"deepspeed": {"zero_optimization": {"stage": 3, "mics_shard_size": 2}}},
            "data 8, ZeRO 3 over 2",
        ),
        ({"deepspeed": {"tensor_parallel": {"autotp_size": 2}}}, "data 4 x tensor 2"),
    ],
)
def test_options_select_a_layout(layout_on_8_ranks, options, layout):
    assert layout_on_8_ranks(SFTConfig(**options)) == layout


def test_deepspeeds_batch_counts_the_data_parallel_ranks(layout_on_8_ranks):
    config = {"train_batch_size": 48, "gradient_accumulation_steps": 2}
    args = SFTConfig(
        tensor_parallel_size=2, deepspeed=config | {"communication_data_type": "bfp16"}
    )
    layout_on_8_ranks(args)
    assert (args.per_device_train_batch_size, args.communication_data_type) == (6, "bf16")
    with pytest.raises(InputError, match="x 8 data-parallel ranks is not"):
        layout_on_8_ranks(SFTConfig(per_device_train_batch_size=6, deepspeed=config))


def test_what_accelerate_launch_sets_is_read(layout_on_8_ranks, monkeypatch):
    given = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3", "GRADIENT_CLIPPING": "0.5"}
    for name, value in (given | {"DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}).items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    assert layout_on_8_ranks(args := SFTConfig()) == "data 8, ZeRO 3 over 8"
    assert (args.max_grad_norm, args.offload_optimizer) == (0.5, "cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "cannot be read as YAML"),
        ("num_processes: 2", "has no distributed_type"),
        ("distributed_type: XLA", "distributed_type must be"),
        ("distributed_type: MULTI_GPU\nnum_machines: 2", "several machines.*torchrun"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: SOME}", "full_shard"),
    ],
)
def test_a_bad_accelerate_file_is_rejected(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        apply_accelerate(SFTConfig(accelerate_config=tmp_path / "a.yaml"))


def test_paddleformers_keys_select_a_layout(layout_on_8_ranks, tmp_path):
    config = {"model_name_or_path": "m", "train_dataset_path": "d", "sharding": "stage2"}
    config |= {"pipeline_parallel_degree": 2, "virtual_pp_degree": 3, "sharding_parallel_size": 2}
    (tmp_path / "a.yaml").write_text(json.dumps(config))
    args = parse(["train", str(tmp_path / "a.yaml")])[1]
    assert layout_on_8_ranks(args) == "data 4 x pipeline 2 in 3 chunks each, ZeRO 2 over 2"


def test_sruns_tasks_are_one_job_only_with_an_address(monkeypatch):
    given = {"STEP_NUM_TASKS": 20, "PROCID": 17, "LOCALID": 1, "NODEID": 2}
    for name, value in (given | {"STEP_TASKS_PER_NODE": "8(x2),4"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launcher_env.rank_info() == (0, 1, 0, 1)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert launcher_env.rank_info() == (17, 20, 1, 4)
