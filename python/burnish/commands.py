"""The work of each command. What a function returns is what `--json` prints."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from burnish import ranks
from burnish._native import engine
from burnish.console import note, printable, say
from burnish.data.named import held_out_source, training_source
from burnish.devices import pick_device
from burnish.errors import InputError, RunError
from burnish.examples import Preparer, for_engine, lazy_tokenizer, open_cache
from burnish.generation import id_list
from burnish.job import job
from burnish.methods import DPOTrainer, KTOTrainer
from burnish.model import AutoModelForCausalLM
from burnish.on_policy import GKDTrainer, GRPOTrainer
from burnish.options import commands, weights
from burnish.options.inference import SamplingOptions
from burnish.options.values import convert
from burnish.pretrain import PretrainTrainer
from burnish.scoring import RewardModel
from burnish.sft import SFTTrainer
from burnish.sources import Source
from burnish.tokenizer import configure, load_tokenizer
from burnish.trainer import Trainer, describe_machine
from burnish.weights import exporting, merging


def train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    if ranks.place().size > 1:  # Early, so that only one rank tells of an error.
        job.join(args, args.device, args.use_cpu, args.device_plugin)
    args.require_one_held_out()
    evaluates = (args.eval_strategy != "no" or args.eval_on_start) and args.test_split_size is None
    eval_dataset = held_out_source(args, beside_training=True) if evaluates else None
    resumes = bool(args.resume_from_checkpoint) or ranks.may_restart()
    engine.check_output_dir(args.folder, args.overwrite_output_dir, resumes)
    args.model_init_kwargs = {"revision": args.model_revision} | (args.model_init_kwargs or {})
    trainer = kind(
        args.model_name_or_path,
        args=args,
        train_dataset=training_source(args),
        eval_dataset=eval_dataset,
        peft_config=args.peft_config(),
        **more,
    )
    return trainer.train().metrics | {"output_dir": args.folder}


def run_sft(args: commands.SFTCommand) -> Any:
    return train(SFTTrainer, args)


def run_pretrain(args: commands.PretrainCommand) -> Any:
    return train(PretrainTrainer, args)


def run_inspect(args: commands.InspectCommand) -> Any:
    from burnish.inspection import inspect

    return inspect(args)


def run_dpo(args: commands.DPOCommand) -> Any:
    return train(DPOTrainer, args, ref_model=args.ref_model_name_or_path)


def run_kto(args: commands.KTOCommand) -> Any:
    return train(KTOTrainer, args, ref_model=args.ref_model_name_or_path)


def run_grpo(args: commands.GRPOCommand) -> Any:
    model = [RewardModel(name)] if (name := args.reward_model_name_or_path) else []
    return train(GRPOTrainer, args, reward_funcs=[*model, *(args.reward_funcs or [])])


def run_gkd(args: commands.GKDCommand) -> Any:
    return train(GKDTrainer, args)


def run_eval(args: commands.EvalCommand) -> dict[str, float]:
    if not (args.dataset_name or args.eval_dataset_name or args.datasets or args.eval_datasets):
        raise InputError("`burnish eval` needs --dataset_name.")
    note(*args.notices())
    device = pick_device(args.device, args.use_cpu, args.device_plugin)
    source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
    cache = open_cache(args)
    preparer = Preparer(lazy_tokenizer(source, args, cache), args, cache)
    if args.test_split_size is None:
        held_out = preparer.held_out(held_out_source(args, beside_training=False))
    else:
        held_out = preparer.training(training_source(args))[1]
    model = AutoModelForCausalLM(source.quantized(args.base_format()), args.dtype, device).native
    describe_machine(model)
    figures = engine.evaluate(
        model, for_engine(held_out, model.max_positions), args.micro_batch_tokens
    )
    if not figures["loss"] < math.log(sys.float_info.max):
        raise RunError(f"the loss is {figures['loss']}, so the model's weights are damaged.")
    figures |= {name: int(figures[name]) for name in ("supervised_tokens", "num_tokens")}
    figures["perplexity"] = math.exp(figures["loss"])
    for name, value in figures.items():
        print(f"{name:<20} {round(value, 4)}")
    return figures


class Speaker:
    """Prints a model's text as it comes."""

    def __init__(self, args: commands.GenerateCommand) -> None:
        note(*args.notices())
        device = pick_device(args.device, plugin=args.device_plugin)
        source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
        self.tokenizer = load_tokenizer(source)
        if isinstance(args, commands.ChatCommand):
            configure(self.tokenizer, args.chat_template_path)
            if not self.tokenizer.chat_template:
                raise InputError(
                    "this model has no chat template. Give one with --chat_template_path."
                )
        self.model = AutoModelForCausalLM(source.quantized(args.base_format()), args.dtype, device)
        describe_machine(self.model.native)
        chosen = {name: getattr(args, name) for name in SamplingOptions.declared()}
        self.options = {name: value for name, value in chosen.items() if value is not None}
        if args.changed("temperature", "top_k", "top_p", "min_p"):
            self.options.setdefault("do_sample", True)
        torch.manual_seed(torch.seed() if args.seed is None else args.seed)

    def speak(self, prompt: list[int], **options: Any) -> dict[str, Any]:
        from transformers import TextStreamer

        def show(text: str, stream_end: bool = False) -> None:
            text = printable(text) if sys.stdout.isatty() else text
            print(text, end="\n" * stream_end, flush=True)

        streamer = TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = show
        options |= self.options
        ids = self.model.generate([prompt], streamer=streamer, tokenizer=self.tokenizer, **options)
        new = ids[0, len(prompt) :].tolist()
        return {"text": self.tokenizer.decode(new, skip_special_tokens=True), "token_ids": new}


def run_generate(args: commands.GenerateCommand) -> dict[str, Any]:
    speaker = Speaker(args)
    if speaker.tokenizer.chat_template:
        note("the prompt is continued as it is. `burnish chat --prompt` applies the chat template.")
    return speaker.speak(speaker.tokenizer(args.prompt)["input_ids"])


def typed_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        say("Type a message. /clear starts afresh, and Ctrl-D ends.")
    while True:
        print("> " * interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield convert("a message", line.rstrip("\r\n"), str)


def run_chat(args: commands.ChatCommand) -> dict[str, Any]:
    from jinja2 import TemplateError

    speaker = Speaker(args)
    tokenizer = speaker.tokenizer
    stops = id_list(getattr(speaker.model.generation_config, "eos_token_id", None))
    stops += id_list(tokenizer.eos_token_id)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages, reply = list(opening), dict[str, Any](text="", token_ids=[])
    for text in typed_lines() if args.prompt is None else [args.prompt]:
        if text == "/clear":
            messages = list(opening)
            continue
        messages.append({"role": "user", "content": text})
        try:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            raise InputError(f"the chat template failed on this conversation: {error}") from error
        reply = speaker.speak(prompt, eos_token_id=stops)
        messages.append({"role": "assistant", "content": reply["text"]})
    return reply | {"messages": messages}


def run_merge(args: weights.MergeCommand) -> dict[str, Any]:
    return merging.run(args)


def run_export(args: weights.ExportCommand) -> dict[str, Any]:
    return exporting.run(args)


def run_models(_: commands.ModelsCommand) -> list[dict[str, Any]]:
    families = engine.families()
    for family in families:
        print("{model_type:<12} {architecture:<22} {summary}".format(**family))
    return families
