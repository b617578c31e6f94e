"""The commands as a user runs them on a GPU, in bf16, beside the same commands on the CPU."""

import json
import signal

import layouts
import pytest
import torch
import transformers
import vision_models
from test_families import aligned, no_fallbacks

from burnish.logging.progress import ProgressDisplay

STEPS = ["--max_steps", 4, "--per_device_train_batch_size", 4, "--learning_rate", "1e-3"]
STEPS += ["--logging_steps", 1, "--bf16"]
LOSS_GAP = 1e-2  # relative, between two devices' bf16


@pytest.fixture
def model(tiny_model):
    return tiny_model("qwen3", **aligned("qwen3") | {"intermediate_size": 64})


@pytest.fixture
def train(burnish, model, tmp_path):
    """Returns the logged steps."""

    def run(method, where, *more, out="out", status=0, model=model, rows=None):
        data = tmp_path / "rows.jsonl"
        rows = rows or layouts.rows_for(method)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = ["--model_name_or_path", model, "--dataset_name", data, "--device", where]
        burnish(
            method.lower(), *words, "--output_dir", tmp_path / out, *STEPS, *more, status=status
        )
        lines = map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]

    return run


def assert_same_losses(ours, wanted):
    assert len(ours) == 4
    losses = [[line["loss"] for line in log] for log in (ours, wanted)]
    assert losses[0] == pytest.approx(losses[1], rel=LOSS_GAP)


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("SFT", ["--test_split_size", 4]),
        ("SFT", ["--use_peft", "--packing", "--max_length", 128]),
        ("SFT", ["--use_peft", "--load_in_4bit"]),
        ("Pretrain", ["--max_length", 48]),
        ("DPO", ["--learning_rate", "1e-4"]),
        ("KTO", ["--use_peft"]),
    ],
    ids=str,
)
def test_a_command_trains_as_on_the_cpu(train, device, method, more):
    with no_fallbacks():
        ours = train(method, device, *more)
    assert_same_losses(ours, train(method, "cpu", *more, out="cpu"))


def test_sft_on_images(train, device, vision_model, tmp_path):
    rows = []
    for index in range(4):
        vision_models.noise_image(24, 16 + 8 * index, index).save(tmp_path / f"{index}.png")
        question = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "A blur"}]
        rows.append({"messages": turns, "images": [str(tmp_path / f"{index}.png")]})
    given = {"model": vision_model("qwen2_5_vl"), "rows": rows}
    assert_same_losses(train("SFT", device, **given), train("SFT", "cpu", out="cpu", **given))


def test_grpo_samples_from_the_policy_and_has_a_gradient(train, device):
    more = ["--reward_funcs", "layouts.even_ids", "--num_generations", 4]
    with no_fallbacks():
        log = train("GRPO", device, *more, "--max_completion_length", 12)
    assert all(line["sampling/sampling_logp_difference/max"] < 0.1 for line in log)
    assert all(0 < line["grad_norm"] < 100 for line in log)


@pytest.mark.parametrize("on_policy", [0, 1])
def test_gkd_nears_its_teacher(train, device, tiny_model, on_policy):
    more = ["--teacher_model_name_or_path", tiny_model("llama", **aligned("llama"))]
    more += ["--lmbda", on_policy, "--max_new_tokens", 12, "--learning_rate", "1e-2"]
    with no_fallbacks():
        log = train("GKD", device, *more)
    assert log[-1]["loss"] < log[0]["loss"]


def test_an_interrupted_run_resumes(train, device, monkeypatch, tmp_path):
    whole, show = train("SFT", device, out="whole"), ProgressDisplay.on_step

    def interrupt(self, step):
        show(self, step)
        if step["step"] == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ProgressDisplay, "on_step", interrupt)
    assert len(train("SFT", device, status=1)) < 4
    assert not (tmp_path / "out/model.safetensors").exists()
    assert_same_losses(train("SFT", device, "--resume_from_checkpoint", "true"), whole)


def test_an_adapter_generates_and_exports(burnish, train, device, tmp_path):
    train("SFT", device, "--use_peft")
    tuned = ["--model_name_or_path", tmp_path / "out", "--device", device, "--json"]
    burnish("export", *tuned, "--output_dir", tmp_path / "merged", "--dtype", "float32")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")("red sky").input_ids
    words = ["--prompt", "red sky", "--max_new_tokens", 12, "--temperature", 0]
    new = burnish("generate", *tuned, *words)[0]["token_ids"]
    logits = merged(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    # bf16 may choose the second of two tokens that nearly tie.
    assert (logits.amax(1) - logits[range(len(new)), new]).max() < 0.1

    data = ["--dataset_name", tmp_path / "rows.jsonl"]
    loss = burnish("eval", *tuned, *data)[0]["loss"]
    assert loss == pytest.approx(burnish("eval", *tuned, *data, "--device", "cpu")[0]["loss"], 1e-4)
    for scheme in ("int8", "gptq", "q8_0"):
        more = ["--output_dir", tmp_path / scheme, "--quantization", scheme]
        assert burnish("export", *tuned, *data, *more)[0]["bytes"] > 0


def test_doctor_reads_the_gpu(burnish, device, tmp_path):
    if not device.startswith("cuda"):
        pytest.skip("needs NVML")
    report = burnish("doctor", "--load_seconds", 1, "--output_dir", tmp_path, "--json")[0]
    assert report["gpus"][0]["name"] == torch.cuda.get_device_name(0)
