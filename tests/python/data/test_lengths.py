"""Without max_length nothing is truncated, and examples beyond the context or memory are errors."""

import json
import random
import re
from pathlib import Path

import oracle
import pytest
import tiny

import burnish as api
from burnish._native import engine
from burnish.data.context_length import ContextLength
from burnish.errors import InputError

SHORT = 128  # the context of the model `short`
QUICK = ["--dataset_name=rows.jsonl", "--max_steps=1", "--bf16=false", "--overwrite_output_dir"]
METHODS = ["sft", "dpo", "kto", "gkd"]


@pytest.fixture(autouse=True)
def here(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "long").symlink_to(tiny_model())
    (tmp_path / "short").symlink_to(tiny_model(max_position_embeddings=SHORT))
    (tmp_path / "learned").symlink_to(tiny_model("gpt2"))
    (tmp_path / "length_rewards.py").write_text(
        "def own(prompts, name, completion_ids, **_):\n"
        "    assert all(p.startswith(n) for p, n in zip(prompts, name))\n"
        "    return [float(sum(ids)) for ids in completion_ids]\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def row_of(method, prompt, completion, name="a"):
    """A row with these token counts in its prompt and in its longest completion, EOS included."""
    start, end = name.ljust(prompt, "p"), "b" * (completion - 1)
    if method == "dpo":
        return {"prompt": start, "chosen": end, "rejected": "no"}
    if method == "grpo":
        return {"prompt": start, "name": name}
    return {"prompt": start, "completion": end} | ({"label": name < "c"} if method == "kto" else {})


def command(method, model, prompt, completion):
    """Its third row has these lengths, and three others are short."""
    sizes = {"a": (4, 4), "b": (5, 4), "c": (prompt, completion), "d": (6, 4)}
    write([row_of(method, *size, name) for name, size in sizes.items()])
    own = {
        "gkd": [f"--teacher_model_name_or_path={model}", "--lmbda=0"],
        "grpo": ["--reward_funcs=length_rewards.own", "--num_generations=2"],
    }
    batch = "--per_device_train_batch_size=4"
    return [method, f"--model_name_or_path={model}", *QUICK, batch, *own.get(method, [])]


@pytest.mark.parametrize("method", METHODS)
def test_every_token_of_a_long_example_is_trained(burnish, method):
    result, stderr = burnish(*command(method, "long", 1100, 300), "--json")
    assert "4 examples, 0 dropped, 0 truncated" in stderr and "longest 1,400" in stderr
    assert result["num_tokens"] >= 1400 + 8 + 9 + 10
    assert burnish(*command(method, "long", 1100, 300), "--max_length=1024", "--json")[0][
        "num_tokens"
    ] <= (1024 + 50)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("model", "context"), [("short", SHORT), ("learned", tiny.POSITIONS)])
def test_an_example_past_the_context_stops_and_the_named_options_proceed(
    burnish, method, model, context
):
    burnish(*command(method, model, 20, context - 20))
    words = command(method, model, 20, context - 19)
    message = f"line 3 has {context + 1} tokens, but the model's context is {context}."
    stderr = burnish(*words, status=2)[1]
    assert message in stderr and message in burnish("plan", *words, "--gpu=h100", status=2)[1]
    lengths = re.findall(r"set max_length to (\d+)", stderr)
    assert lengths == [str(context), *[str(context + 1)] * (model == "short")]
    for length in lengths:
        stderr = burnish(*words, f"--max_length={length}")[1]
        assert ("which max_length allows" in stderr) == (int(length) > context)
    stderr = burnish(*words, "--skip_bad_rows")[1]
    assert re.search(r"warning: .*rows.jsonl, line 3", stderr)
    assert (
        "1 dropped" if method == "sft" else "3 examples, 0 dropped, 0 truncated, 1 skipped"
    ) in stderr


@pytest.mark.parametrize("method", METHODS)
def test_a_max_length_past_learned_positions_is_not_lowered(burnish, method):
    stderr = burnish(*command(method, "learned", 20, 300), "--max_length=1024", status=2)[1]
    assert "set max_length to 256" in stderr


def test_held_out_examples_are_checked_too(burnish):
    words = command("sft", "short", 4, 4)
    write([{"text": "a"}, {"text": "a" * SHORT}], "held.jsonl")
    held = ["--model_name_or_path=short", "--dataset_name=held.jsonl"]
    training = [*words, "--eval_dataset_name=held.jsonl", "--eval_strategy=epoch"]
    for own in (training, ["eval", *held], ["inspect", *held]):
        out, stderr = burnish(*own, status=2)
        assert "held.jsonl, line 2 has 129 tokens" in stderr
    assert "longest 129" in out


def test_kto_truncates_only_its_mismatched_pairs_to_the_positions(burnish):
    words = command("kto", "learned", 4, 4)
    write([row_of("kto", 240, 4, "a"), row_of("kto", 4, 240, "d")])
    assert "0 truncated" in burnish(*words)[1]


@pytest.mark.parametrize(
    ("method", "option", "more"),
    [("grpo", "max_completion_length", []), ("gkd", "max_new_tokens", ["--lmbda=1"])],
)
def test_a_prompt_must_leave_room_for_its_completion(burnish, method, option, more):
    words = [word for word in command(method, "short", SHORT - 6, 2) if word != "--lmbda=0"] + more
    stderr = burnish(*words, f"--{option}=7", status=2)[1]
    assert "line 3 has a prompt of 122 tokens" in stderr and f"Lower {option} to 6" in stderr
    assert "4 examples" in burnish(*words, f"--{option}=6")[1]
    words = [word for word in words if word != "--max_steps=1"]
    assert "1 skipped" in burnish(*words, f"--{option}=7", "--skip_bad_rows", "--max_steps=3")[1]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, 4096),
        ({"max_position_embeddings": None}, 2048),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 16384),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 8192),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 16384),
        (
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4,
                    "original_max_position_embeddings": 1024,
                }
            },
            4096,
        ),
        ({"rope_parameters": tiny.MODELS["llama-llama3"]["rope_parameters"]}, 4096),
        ({"rope_parameters": tiny.MODELS["llama-longrope"]["rope_parameters"]}, 4096),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8.0}}, 4096),
        ({"model_type": "unheard_of"}, None),
    ],
)
def test_the_context_follows_ropes_scaling(fields, tokens):
    config = tiny.LLAMA | {"max_position_embeddings": 4096} | fields
    config = {key: value for key, value in config.items() if value is not None}
    assert ContextLength.of_config(config) == (tokens, None)


@pytest.mark.parametrize("seed", range(10))
def test_best_fit_keeps_every_token_and_gives_a_longer_example_its_own_sequence(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(8, rng.choice([30, 64, 200])) for _ in range(rng.choice([40, 1200]))]
    data = oracle.dataset([([1] * n, [1] * n) for n in lengths], packing=True, packing_length=64)
    assert sum(data.sequence_lengths()) == sum(lengths)
    assert sorted(n for n in data.sequence_lengths() if n > 64) == sorted(
        n for n in lengths if n > 64
    )


def examples_of(lengths, model="long", kind="SFT", **options):
    args = getattr(api, f"{kind}Config")(bf16=False, **options)
    rows = [{"text": "a" * (n - 1)} for n in lengths] if isinstance(lengths, list) else lengths
    return getattr(api, f"{kind}Trainer")(model, args, train_dataset=rows)._train.dataset


@pytest.mark.parametrize("strategy", [None, "bfd", "bfd_split", "fill", "wrapped"])
def test_data_that_1024_does_not_truncate_has_one_fingerprint(strategy):
    lengths = [700, 30, 1024, 500, 90, 400] + [2500] * (strategy not in (None, "bfd"))
    options = {"packing": True, "packing_strategy": strategy} if strategy else {}
    data = examples_of(lengths, **options)
    assert data.fingerprint == examples_of(lengths, max_length=1024, **options).fingerprint
    assert data.summary["tokens"] == sum(lengths)


def test_packed_sequences_have_their_own_length(capsys):
    assert examples_of([1500, 600, 400], packing=True).sequence_lengths() == [1500, 1000]
    assert "98.8% full" in capsys.readouterr().err
    assert examples_of([1500, 600, 400], packing=True, packing_length=4096).sequence_lengths() == [
        2500
    ]
    assert examples_of([300], "short", "Pretrain").sequence_lengths() == [
        SHORT,
        SHORT,
        300 - 2 * SHORT,
    ]


@pytest.mark.parametrize("packing", [False, True])
def test_a_stream_of_long_examples_is_read_only_as_far_as_needed(burnish, packing):
    write({"text": f"{n} " + "a" * 1500} for n in range(2500))
    words = ["--dataset_streaming", "--max_steps=600", "--per_device_train_batch_size=2"]
    words += ["--model_name_or_path=long", f"--packing={packing}", "--num_examples=0", "--json"]
    found, _ = burnish("inspect", "rows.jsonl", *words)
    assert 1200 <= found["rows"] < 2000 and found["truncated_rows"] == 0


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_an_example_past_the_memory_is_named_with_a_length_that_fits(burnish, tiny_model, method):
    roomy = tiny_model(max_position_embeddings=10**6, intermediate_size=4096)
    words = command(method, roomy, 20, 200_000)
    gpu = '--gpu={"like":"h100","memory_gib":2}'
    found, _ = burnish("plan", *words, gpu, "--json")
    assert not found["fits"] and "rows.jsonl, line 3, has 200020 tokens" in found["shortage"]
    length = re.search(r"set max_length to (\d+)", found["shortage"])[1]
    assert burnish("plan", *words, gpu, f"--max_length={length}", "--json")[0]["fits"]


def test_a_held_out_example_past_the_memory_stops_the_run(tiny_model):
    roomy = tiny_model(max_position_embeddings=10**6, intermediate_size=4096)
    limit = engine.resident_bytes() + 10**9
    args = api.SFTConfig(bf16=False, max_memory=str(limit), eval_strategy="epoch")
    data = {"train_dataset": [{"text": "a"}], "eval_dataset": [{"text": "a" * 200_000}]}
    with pytest.raises(InputError, match="eval_dataset, row 0, has 200001 tokens"):
        api.SFTTrainer(roomy, args, **data).train()


def test_a_plan_with_no_data_and_no_max_length_states_what_it_assumes(burnish):
    assert (
        "have 1024 tokens" in burnish("plan", "sft", "--model_name_or_path=long", "--gpu=h100")[0]
    )


def test_a_pair_with_no_prompt_stops_but_an_identical_one_is_a_warning(burnish):
    words = command("dpo", "long", 4, 4)
    good = {"chosen": "it is calm", "rejected": "it is rough"}
    write([good, {"chosen": "same", "rejected": "same"}, {"chosen": "yes", "rejected": "no"}])
    assert "line 3: the prompt has no tokens" in burnish(*words, status=2)[1]
    assert "2 dropped" in burnish(*words, "--skip_bad_rows")[1]
    write([good, {"chosen": "same", "rejected": "same"}])
    assert "warning: dropped: rows.jsonl, line 2: the chosen and rejected" in burnish(*words)[1]


def test_chats_that_never_train_a_stop_token_are_rejected_but_token_ids_are_not(burnish):
    words = command("sft", "long", 4, 4)
    write([{"input_ids": [5, 6, 7]}])
    assert "warning: the stop token <|im_end|> is never trained" in burnish(*words)[1]
    Path("bare.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    write([{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}])
    words = [*words, "--chat_template_path=bare.jinja", "--overwrite_output_dir"]
    assert "never trained" not in burnish(*words)[1]  # The reply gets EOS.
    write([{"messages": [{"role": "user", "content": "a"}]}])
    assert "eos_token" in burnish(*words, "--completion_only_loss=false", status=2)[1]


def test_a_note_stays_a_note_when_its_tokens_come_from_the_cache(burnish):
    words = [*command("sft", "long", 4, 4), "--dataset_streaming"]
    write({"text": str(n)} for n in range(1500))
    for _ in range(2):
        assert "note: only the first 1,000 rows" in burnish(*words)[1]
