"""Mixtures and packing, against `datasets` and TRL."""

import bisect
import json
import random
from collections import Counter

import datasets
import oracle
import pytest
from safetensors.torch import load_file

import burnish
from burnish import Mixture, SFTConfig, SFTTrainer
from burnish._native import engine
from burnish.errors import InputError


def mix(sizes, strategy, weights=None, **options):
    subsets = [json.dumps({"weight": w}) for w in weights or [1] * len(sizes)]
    return engine.mix(
        list(zip(sizes, subsets, strict=True)), json.dumps({"mix_strategy": strategy, **options})
    )


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
@pytest.mark.parametrize("sizes", [(3, 3), (2, 7), (7, 2), (5, 1, 9), (4, 6, 3, 6)])
def test_equal_weights_interleave_as_datasets_does(sizes, strategy):
    parts = [
        datasets.Dataset.from_dict({"s": [s] * n, "i": list(range(n))}) for s, n in enumerate(sizes)
    ]
    theirs = datasets.interleave_datasets(parts, stopping_strategy=strategy)
    assert mix(sizes, strategy) == [(row["s"], row["i"]) for row in theirs]


def test_fractions_keep_the_rows_that_trl_keeps(monkeypatch):
    from trl.scripts import utils

    rng = random.Random(0)
    for _ in range(30):
        sizes = [rng.randrange(1, 60) for _ in range(3)]
        source_counts = [rng.choice([0.1, 0.25, 1, 3]) for _ in sizes]
        made = [
            datasets.Dataset.from_dict({"s": [s] * n, "i": list(range(n))})
            for s, n in enumerate(sizes)
        ]
        monkeypatch.setattr(datasets, "load_dataset", lambda path, made=made, **_: made[int(path)])
        entries = [{"path": str(s), "fraction": share} for s, share in enumerate(source_counts)]
        theirs = utils.get_dataset(utils.DatasetMixtureConfig(datasets=entries))["train"]
        assert mix(sizes, "fractions", source_counts) == [(row["s"], row["i"]) for row in theirs]


@pytest.mark.parametrize("seed", range(40))
def test_interleaving_holds_the_weights_at_every_point(seed):
    rng = random.Random(seed)
    sizes = [rng.randrange(1, 200) for _ in range(rng.randrange(2, 5))]
    weights = [rng.uniform(0.2, 3) for _ in sizes]
    for strategy, ends in (("first_exhausted", max), ("all_exhausted", min)):
        counts = Counter()
        for at, (source, row) in enumerate(mix(sizes, strategy, weights), 1):
            assert row == counts[source] % sizes[source]
            counts[source] += 1
            assert all(
                abs(counts[s] - at * w / sum(weights)) < len(sizes) / 2
                for s, w in enumerate(weights)
            )
        assert ends(counts[s] / size for s, size in enumerate(sizes)) == 1


def test_sampling_follows_the_weights_and_repeats_no_row_early():
    picks = mix([50, 5000, 9], "sample", [3, 1, 0], num_samples_each_epoch=8000, seed=1)
    assert picks == mix([50, 5000, 9], "sample", [3, 1, 0], num_samples_each_epoch=8000, seed=1)
    assert picks != mix([50, 5000, 9], "sample", [3, 1, 0], num_samples_each_epoch=8000, seed=2)
    small, large = ([row for source, row in picks if source == s] for s in (0, 1))
    assert len(small) + len(large) == 8000 and abs(len(small) - 6000) < 4 * 39  # its deviation
    assert sorted(small[50:100]) == list(range(50)) != small[:50]
    assert len(set(large)) == len(large) and max(large) > 4900


SHORT = [{"text": f"a{n}"} for n in range(40)]
LONG = [{"text": f"{n} " + "b" * 60} for n in range(30)]


@pytest.fixture
def make(tiny_model, tmp_path):
    def trainer(data, held_out=None, **options):
        options = {"output_dir": tmp_path / "out", "bf16": False, "learning_rate": 1e-2} | options
        return SFTTrainer(
            tiny_model(), SFTConfig(**options), train_dataset=data, eval_dataset=held_out
        )

    return trainer


@pytest.mark.parametrize("unit", ["rows", "tokens"])
def test_weights_are_proportions_of_rows_or_of_tokens(make, unit):
    short, long = make(
        Mixture({"short": SHORT, "long": LONG}, [1, 3]), mix_unit=unit
    )._train.source_counts()
    assert (short["name"], long["name"]) == ("short", "long")
    assert long[unit] / short[unit] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("strategy", ["concat", "sample", "first_exhausted", "all_exhausted"])
def test_a_mixed_run_resumes_bit_for_bit(make, tmp_path, strategy):
    options = {
        "mix_strategy": strategy,
        "max_steps": 9,
        "save_steps": 4,
        "packing": True,
        "max_length": 128,
        "shuffle_dataset": True,
        "per_device_train_batch_size": 4,
    }
    data = Mixture([SHORT, LONG], [2, 1])
    make(data, **options).train()
    make(data, **options, output_dir=tmp_path / "again").train(tmp_path / "out" / "checkpoint-4")
    oracle.assert_same_bits(
        *(load_file(tmp_path / out / "model.safetensors") for out in ("out", "again"))
    )
    if strategy != "concat":
        with pytest.raises(InputError, match="fingerprint"):
            make(Mixture([SHORT, LONG], [1, 1]), **options).train(True)


@pytest.mark.parametrize(("size", "held"), [(0.1, [4, 3]), (7, [4, 3])])
def test_rows_are_held_out_of_each_source_and_each_gets_its_loss(make, tmp_path, size, held):
    trainer = make(
        Mixture({"short": SHORT, "long": LONG}, [5, 1]),
        test_split_size=size,
        eval_strategy="epoch",
        max_steps=1,
    )
    assert [data.summary["examples"] for data in trainer._eval_data.values()] == held
    assert not any(
        data.overlap(trainer._train_data)["rows"]["count"] for data in trainer._eval_data.values()
    )
    trainer.train()
    line = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[-1])
    counts = [data.summary["supervised_tokens"] for data in trainer._eval_data.values()]
    mean = (line["eval_short_loss"] * counts[0] + line["eval_long_loss"] * counts[1]) / sum(counts)
    assert (
        line["eval_loss"] == pytest.approx(mean)
        and line["eval_short_loss"] != line["eval_long_loss"]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_examples_of_a_split_chat_are_held_out_together(make, seed):
    def chat(n):
        turns = [("user", f"q{n}"), ("assistant", "a")] * (1 + n % 3)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    trainer = make([*map(chat, range(12))], split_turns=True, test_split_size=0.3, seed=seed)
    train, held = (
        [example["place"] for example in data.first_documents(99)]
        for data in (trainer._train_data, *trainer._eval_data.values())
    )
    assert not {*train} & {*held}
    assert len(train) + len(held) == 24 and 8 <= len(held) <= 10


def test_a_config_of_trl_mixes_files_of_different_formats(
    burnish, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps(row | {"prompt": "x", "completion": "y"}) + "\n" for row in SHORT)
    )
    (tmp_path / "sums.csv").write_text("q,a\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(20)))
    (tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {tiny_model()}\noutput_dir: out\nmax_steps: 1\neval_strategy: steps\n"
        "test_split_size: 0.25\ndatasets:\n"
        "  - {path: json, data_files: a.jsonl, columns: [text], fraction: 1}\n"
        "  - {path: sums.csv, dataset_columns: {instruction: q, output: a}, fraction: 1}\n"
    )
    _, err = burnish("sft", "--config", "run.yaml")
    assert "a: 15 examples" in err and "sums: 15 examples" in err and "0.50 passes" in err
    line = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[-1])
    again, _ = burnish("eval", "--config", "run.yaml", "--model_name_or_path", "out", "--json")
    assert again["sums_loss"] == pytest.approx(line["eval_sums_loss"], rel=0.02)  # fp32 beside bf16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one"),
        (([SHORT, LONG], [1]), "1 weights for 2 sources"),
        (([SHORT, LONG], [1, -1]), "0 or more"),
        (([{"path": "a", "weight": 1}, "b"],), "every source a weight"),
        (([{"path": "a", "wieght": 1}],), "source 1: .*nearest is 'weight'"),
        (([{"split": "a"}],), "no path"),
    ],
)
def test_bad_mixtures_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        Mixture(*arguments)


def test_weights_that_would_never_end_are_rejected(make):
    with pytest.raises(InputError, match="exhausting source 1"):
        make(Mixture([SHORT, LONG], [1e-12, 1]))


PAIRS = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no" * n} for n in range(1, 7)]


def test_preference_methods_mix_skip_and_evaluate_by_source(tiny_model, tmp_path, capsys):
    bad = [
        *PAIRS[:2],
        {"prompt": "a", "chosen": "b"},
        {"prompt": "a", "chosen": "\ud800", "rejected": "c"},
    ]
    args = burnish.DPOConfig(
        tmp_path, max_steps=2, bf16=False, skip_bad_rows=True, learning_rate=1e-2
    )
    trainer = burnish.DPOTrainer(
        tiny_model(),
        None,
        args,
        train_dataset=Mixture({"all": PAIRS, "few": bad}, [1, 1]),
        eval_dataset={"a": PAIRS[:1], "b": PAIRS[1:]},
    )
    err = capsys.readouterr().err
    assert "train: 12 examples, 0 dropped, 0 truncated, 2 skipped" in err
    assert "skipped train_dataset['few'], row 2: there is no 'rejected'" in err
    trainer.train()
    both = trainer.evaluate()
    assert both["eval_b_loss"] == pytest.approx(trainer.evaluate(PAIRS[1:])["eval_loss"], rel=1e-5)
    assert both["eval_loss"] == pytest.approx(trainer.evaluate(PAIRS)["eval_loss"], rel=1e-5)


def test_pairs_in_other_tools_formats_give_the_same_tokens():
    import tiny

    from burnish.data import EncodeOptions, read_rows
    from burnish.data.tokenize import prompts

    prompt, good, bad = (
        {"role": r, "content": c}
        for r, c in (("user", "Q"), ("assistant", "A"), ("assistant", "B"))
    )
    rows = [
        {"prompt": [prompt], "chosen": [good], "rejected": [bad]},
        {"messages": [prompt], "chosen_response": [good], "rejected_response": [bad]},
        {"src": ["Q"], "tgt": [], "response": [["B"], ["A"]], "sort": [0, 1]},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "Chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ]
    found = prompts.encode_preference_pairs(
        read_rows(rows), tiny.tokenizer(), EncodeOptions()
    ).examples
    segments = [[segment.tolist() for segment in example.segments] for example in found]
    assert segments == segments[:1] * len(rows)


def like_gsm8k(count, seed):
    rng = random.Random(seed)
    return [min(95 + int(rng.gammavariate(3, 41)), 600) for _ in range(count)]


def best_fit_decreasing(lengths, capacity):
    free = []
    for length in sorted(lengths, reverse=True):
        at = bisect.bisect_left(free, length)
        bisect.insort(free, (free.pop(at) if at < len(free) else capacity) - length)
    return [capacity - space for space in free]


@pytest.mark.parametrize("seed", range(3))
def test_refined_packing_fills_each_sequence_but_the_last(seed):
    lengths = like_gsm8k(4000, seed)
    rows = [([1] * n, [1] * n) for n in lengths]
    refined = oracle.dataset(rows, packing=True, max_length=2048).sequence_lengths()
    plain = best_fit_decreasing(lengths, 2048)
    assert sum(refined) == sum(plain) and len(refined) < len(plain) and max(refined) == 2048
    assert sorted(refined)[1] >= 0.99 * 2048 > sorted(plain)[1]
