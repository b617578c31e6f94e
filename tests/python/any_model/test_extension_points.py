"""Collators, losses, optimizers and metrics of the user's own, against plain torch."""

import copy

import numpy as np
import pytest
import small_runs as runs
import tiny
import torch
import transformers
from any_model import tiny_model as any_tiny_model

import burnish
from burnish.errors import InputError
from burnish.trainers.extensions.collation import PaddingCollator


@pytest.fixture
def model():
    return tiny.build("llama")


class PassesCount(burnish.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


class UsesOutputs(burnish.SFTTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs, return_outputs=True, **kwargs)[0]


class BatchMean(burnish.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


ACCUMULATED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("cls", "options"),
    [(PassesCount, ACCUMULATED), (UsesOutputs, {"gradient_checkpointing": True}), (BatchMean, {})],
)
def test_an_overridden_compute_loss_trains(cls, options, model, tmp_path):
    theirs = copy.deepcopy(model)
    run = runs.trainer(model, tmp_path, cls=cls, **options)
    run.train()
    assert runs.logged(run) == pytest.approx(runs.plain_training(theirs, run), rel=1e-5)
    runs.assert_same_weights(model, theirs)
    plain = runs.trainer(tmp_path, tmp_path / "plain").evaluate(runs.COMPLETIONS)["eval_loss"]
    assert run.evaluate(runs.COMPLETIONS)["eval_loss"] == pytest.approx(plain, rel=1e-5)


def test_a_batch_mean_is_averaged_over_accumulated_batches(model, tmp_path):
    run = runs.trainer(model, tmp_path, cls=BatchMean, max_steps=1, **ACCUMULATED)
    each = [model(**PaddingCollator(0)([run.train_dataset[i]])).loss.item() for i in range(2)]
    assert run.train().training_loss == pytest.approx(np.mean(each), rel=1e-5)


@pytest.mark.parametrize("options", [{"label_smoothing_factor": 0.1}, {"loss_type": "dft"}])
def test_the_base_compute_loss_follows_the_options(options, tiny_model, tmp_path):
    options = options | {"packing": True, "max_length": 64}
    ours = runs.train(tiny_model(), tmp_path / "own", cls=PassesCount, **options)
    assert ours == pytest.approx(runs.train(tiny_model(), tmp_path / "plain", **options), rel=2e-4)


def test_dpo_over_batches_is_the_built_in_one(tiny_model, tmp_path):
    class Passes(burnish.DPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs)

    options = {"method": "DPO", "loss_type": ["ipo", "sigmoid"], "beta": 0.3}
    ours = runs.train(tiny_model(), tmp_path / "own", cls=Passes, **options)
    assert ours == pytest.approx(runs.train(tiny_model(), tmp_path / "plain", **options), rel=2e-4)


def test_a_collator_gets_other_columns_or_untokenized_rows(model, tmp_path):
    seen, tokenizer = [], tiny.tokenizer()

    def collate(rows):
        seen.append(rows[0])
        batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
        return dict(batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100))

    options = {"max_steps": 1, "arguments": {"data_collator": collate}}
    raw = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    first = runs.train(copy.deepcopy(model), tmp_path / "raw", **raw, **options)
    assert seen[-1] == runs.COMPLETIONS[0]
    assert runs.train(model, tmp_path / "both", remove_unused_columns=False, **options) == first
    assert seen[-1].keys() == {"prompt", "completion", "input_ids", "labels"}
    with pytest.raises(InputError, match=r"KeyError\('prompt'\).*skip_prepare_dataset"):
        runs.train(model, tmp_path / "neither", **options)


def test_a_flattening_collator_runs_only_where_examples_stay_apart(model, tmp_path):
    arguments = {"data_collator": transformers.DataCollatorWithFlattening()}
    theirs = copy.deepcopy(model)
    run = runs.trainer(model, tmp_path / "llama", arguments=arguments)
    run.train()
    assert runs.logged(run) == pytest.approx(runs.plain_training(theirs, run), rel=1e-5)
    with pytest.raises(InputError, match="would attend to each other"):
        runs.train(any_tiny_model("lfm2"), tmp_path / "lfm2", arguments=arguments)


def test_a_users_optimizer_steps_as_in_torch(model, tmp_path):
    def sgd(model):
        groups = [
            {"params": model.model.layers.parameters()},
            {"params": [model.model.norm.weight], "lr": 1},
        ]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    theirs = copy.deepcopy(model)
    run = runs.trainer(model, tmp_path, arguments={"optimizers": (sgd(model), None)})
    run.train()
    optimizer = sgd(theirs)
    optimizer.zero_grad = theirs.zero_grad  # As transformers does, for the parameters it lacks.
    assert runs.logged(run) == pytest.approx(runs.plain_training(theirs, run, optimizer), rel=1e-5)
    assert runs.logged(run, "learning_rate") == pytest.approx([0.1, 0.1 * 2 / 3, 0.1 / 3])
    runs.assert_same_weights(model, theirs)


def test_a_users_optimizer_and_scheduler_resume_with_the_same_bits(tmp_path):
    def train(name, **options):
        model = tiny.build("llama")
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.8, 0.9))
        both = optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
        options |= {"bf16": True, "save_strategy": "steps", "save_steps": 1}
        runs.train(model, tmp_path / name, arguments={"optimizers": both}, **options)
        return model

    whole = train("whole")
    resumed = train("resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1"))
    runs.assert_same_weights(resumed, whole, 0)


@pytest.mark.parametrize("cls", [burnish.SFTTrainer, PassesCount])
def test_compute_metrics_gets_the_logits_and_picks_the_best_model(cls, tiny_model, tmp_path):
    scores = iter([1, 3, 2, 0, 0])

    def metrics(prediction):
        targets = prediction.label_ids[:, 1:]
        correct = (prediction.predictions[:, :-1] == targets)[targets != -100]
        return {"accuracy": correct.mean(), "score": next(scores)}

    arguments = {
        "eval_dataset": runs.COMPLETIONS,
        "compute_metrics": metrics,
        "preprocess_logits_for_metrics": lambda logits, _labels: logits.argmax(-1),
    }
    options = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    best = {
        "metric_for_best_model": "score",
        "load_best_model_at_end": True,
        "save_strategy": "steps",
    }
    run = runs.trainer(tiny_model(), tmp_path, cls=cls, arguments=arguments, **options, **best)
    assert isinstance(run.model, burnish.AutoModelForCausalLM) == (cls is burnish.SFTTrainer)
    run.train()
    assert run.state.best_global_step == 2
    accuracy = runs.trainer(tmp_path, tmp_path / "x").evaluate(runs.COMPLETIONS)[
        "eval_mean_token_accuracy"
    ]
    assert runs.logged(run, "eval_accuracy")[1] == pytest.approx(accuracy) and accuracy > 0

    run.compute_metrics = run.preprocess_logits_for_metrics = None
    logits, labels, found = run.predict(runs.COMPLETIONS)
    assert found["test_loss"] == pytest.approx(runs.logged(run, "eval_loss")[1])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for row, own, own_labels in zip(run.eval_dataset, logits, labels, strict=True):
        expected = theirs(torch.tensor([row["input_ids"]])).logits[0].detach()
        torch.testing.assert_close(
            torch.from_numpy(own[: len(expected)]), expected, rtol=0, atol=1e-4
        )
        assert own_labels.tolist() == row["labels"] + [-100] * (len(own) - len(expected))


def test_misuse_is_refused(model, tiny_model, tmp_path):
    other = torch.optim.SGD(tiny.build("llama").parameters())
    for given, options, message in (
        (model, {"arguments": {"optimizers": (other, None)}}, "holds none of the model's"),
        (
            model,
            {"arguments": {"data_collator": PaddingCollator(0)}, "packing": True},
            "Remove packing",
        ),
        (model, {"arguments": {"data_collator": list}}, "must return a dict"),
        (model, {"dataset_kwargs": {"skip_prepare_dataset": True}}, "needs a data_collator"),
        (model, {"arguments": {"compute_loss_func": lambda *_, **__: 1}}, "scalar tensor"),
        (tiny_model(), {"cls": BatchMean, "model_impl": "native"}, "compute_loss needs a torch"),
    ):
        with pytest.raises(InputError, match=message):
            runs.train(given, tmp_path, overwrite_output_dir=True, **options)
    run = runs.trainer(tiny_model(), tmp_path / "late")
    run.data_collator = PaddingCollator(0)
    with pytest.raises(InputError, match="data_collator was set after the trainer was created"):
        run.train()
