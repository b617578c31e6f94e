"""Translates PaddleFormers' keys for datasets, templates, lengths and packing."""

import re
from pathlib import Path

from burnish.config.compat.paddleformers.translation import Translation
from burnish.config.intervals import IntervalStrategy
from burnish.errors import InputError
from burnish.hub import read_json

_EVAL_DATA_OPTIONS = {"eval_dataset_name", "eval_datasets", "test_split_size"}


def translate_datasets(config: Translation) -> None:
    dataset_type = config.take("dataset_type", str)
    if dataset_type not in (None, "iterable", "map", "pretrain"):
        raise config.error("this dataset_type is not supported. Give the rows it was built from.")
    evaluates = config.take("do_eval", bool)
    interval = config.take("evaluation_strategy", IntervalStrategy) or config.take(
        "eval_strategy", IntervalStrategy
    )
    is_off = evaluates is False or (evaluates is None and interval == "no")
    eval_paths = config.take_list("eval_dataset_path")
    if dataset_type == "pretrain":
        if eval_paths:
            config.ignore("eval_dataset_path is given", "split")
        paths, weights = _megatron_datasets(
            config, splits_eval=not eval_paths and (not is_off or "split" in config.remaining)
        )
    else:
        weights = config.take_list("train_dataset_prob", float)
        paths = config.take_list("train_dataset_path")
        config.ignore("dataset_type is not pretrain", "input_dir", "split")
    if weights and len(weights) != len(paths):
        raise config.error(
            f"there are {len(paths)} sources and {len(weights)} weights. Give one for each."
        )
    if interleaves := dataset_type == "pretrain" and weights:
        config.ignore("input_dir's sources are interleaved by their weights", "mix_strategy")
    # With Burnish's own `datasets`, mix_strategy is passed through.
    read = config.take if paths else config.peek
    strategy = "all_exhausted" if interleaves else read("mix_strategy", str) or "concat"
    if paths:
        extras = [{"weight": weight} for weight in weights] or [{}] * len(paths)
        config.set(
            datasets=[{"path": p, **s} for p, s in zip(paths, extras, strict=True)],
            mix_strategy=strategy,
        )
    elif not config.remaining.keys() & {"dataset_name", "datasets"}:
        raise InputError(f"{config.file} needs train_dataset_path.")
    if strategy not in ("random", "sample"):
        config.ignore("mix_strategy is not random", "num_samples_each_epoch")

    interval = None if interval == "no" else interval
    requested = evaluates or (evaluates is None and interval)
    if is_off:
        config.set(eval_strategy="no")
    elif requested and (
        eval_paths or (config.options | config.remaining).keys() & _EVAL_DATA_OPTIONS or not paths
    ):
        config.set(eval_strategy=interval or "steps", eval_datasets=eval_paths or None)
    elif evaluates:
        raise InputError(
            f"{config.file}: do_eval needs held-out data. Set eval_dataset_path or "
            "test_split_size, or do_eval: false."
        )
    elif requested:
        config.notices.append("no effect from evaluation_strategy: there is no held-out data.")
    elif eval_paths:
        config.notices.append("no effect from eval_dataset_path: do_eval is not set.")
    if config.take("random_shuffle", bool) is False:
        config.set(train_sampling_strategy="sequential")
    if name := config.take("new_special_tokens_path", str):
        try:
            lines = Path(name).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise config.error(f"new_special_tokens_path cannot be read: {error}") from None
        config.set(new_special_tokens=[w for line in lines if (w := line.strip()) and w[0] != "#"])


def _megatron_datasets(config: Translation, splits_eval: bool) -> tuple[list[str], list[float]]:
    ratios = config.take_list("split", float) or [950, 50]
    if min(ratios) < 0 or not ratios[0]:
        raise config.error(f"split is {ratios}. Give the proportions for training and evaluation.")
    if splits_eval and sum(ratios[1:]):
        config.set(test_split_size=sum(ratios[1:]) / sum(ratios))
    words = (config.take("input_dir", str) or "").split()
    if len(words) < 2:
        return words, []
    try:
        return words[1::2], [float(word) for word in words[::2]]
    except ValueError:
        raise config.error("input_dir must be pairs of a weight and a path prefix.") from None


def check_template(config: Translation) -> None:
    """PaddleFormers' named templates are not built in, so only the model's own is accepted."""
    if config.command == "pretrain" or "chat_template_path" in config.remaining:
        return
    if config.peek("use_template", bool) is False:
        raise config.error(
            "use_template: false is not supported: chats are always rendered with a template. Give "
            "one that only joins the turns with chat_template_path, or give examples of "
            "prompt and completion text."
        )
    model = config.peek("model_name_or_path", str) or ""
    is_named = config.peek("template_backend", str) != "jinja"
    if is_named and (family := re.match("[a-z]+", config.peek("template", str) or "")):
        model_config = read_json(Path(model, "config.json").expanduser())
        if family[0] not in f"{model} {model_config.get('model_type')}".lower():
            raise config.error(
                "template names the chat format of another model. Give that format as Jinja "
                "with chat_template_path, or remove template to use the model's own."
            )


def translate_lengths(config: Translation) -> None:
    has_limit = bool(config.remaining.keys() & {"max_length", "max_seq_length", "block_size"})
    # PaddleFormers' default length sizes packed sequences, and truncates nothing.
    size = {} if has_limit else {"packing_length": 4096}
    truncates = config.take("truncate_packing", bool)
    crosses_documents = config.take("use_global_causal_attn", bool)
    fills = config.command == "pretrain" and truncates is not False
    if truncates and not fills:
        config.notices.append("no effect from truncate_packing: the stage is not PT.")
    if fills or config.command == "dpo":
        reason = "documents are split to fill sequences" if fills else "completions are truncated"
        config.ignore(reason, "truncation_strategy")
    elif not has_limit:
        config.ignore("there is no max_seq_len", "truncation_strategy")
    strategy = config.take("truncation_strategy", str) or "delete"
    if strategy == "oral":
        raise config.error("truncation_strategy oral is not supported. Use delete, right or left.")
    modes = {"delete": "drop", "right": "keep_start", "left": "keep_end"}
    if strategy not in modes:
        raise config.error("truncation_strategy must be delete, right or left.")
    if crosses_documents and not fills:
        raise config.error(
            "use_global_causal_attn needs the stage PT and truncate_packing. Remove it."
        )
    if config.command == "dpo":
        if config.peek("packing", bool):
            config.warnings.append(
                "DPO is not packed, so per_device_train_batch_size counts pairs. For the same "
                "batch as in PaddleFormers, multiply it by the pairs that fit in max_seq_len."
            )
        config.ignore("pairs are never padded, and share their prompt", "packing")
        return
    if fills:
        if config.take("packing", bool) is False:
            config.notices.append("no effect from packing: truncate_packing fills every sequence.")
        config.set(packing_strategy="wrapped" if crosses_documents else "fill", **size)
        return
    packs = bool(config.peek("packing", bool))
    config.set(packing=packs, **size if packs else {})
    if has_limit:
        config.set(truncation_mode=modes[strategy])
    if config.command == "sft":
        config.set(assistant_only_loss=True)
    elif packs:
        config.set(packing_strategy="bfd")
