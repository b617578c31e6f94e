"""`burnish generate` and `burnish chat`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from burnish.config import commands, unsupported
from burnish.config.inference import SamplingOptions
from burnish.config.values import convert
from burnish.console import emit_notices, info, note, printable
from burnish.data.formats.media import MediaPlacer
from burnish.data.formats.messages import Chat
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.data.tokenize.image_tokens import ImageTokenizer
from burnish.data.vision import image_io
from burnish.devices import pick_device, print_device_summary
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.auto import AutoModelForCausalLM
from burnish.models.generation import stop_tokens
from burnish.models.processor import make_vision_processor
from burnish.tokenizer.auto import configure_tokenizer, load_tokenizer


class Speaker:
    """Prints a model's text as it comes."""

    def __init__(self, args: commands.GenerateCommand) -> None:
        emit_notices(*args.notices())
        device = pick_device(args.device, plugin=args.device_plugin)
        source = ModelSource.find(str(args.model_name_or_path), args.model_revision, weights=True)
        self.tokenizer = load_tokenizer(source)
        if isinstance(args, commands.ChatCommand):
            configure_tokenizer(self.tokenizer, args.chat_template_path)
            if not self.tokenizer.chat_template:
                raise InputError(
                    "this model has no chat template. Give one with --chat_template_path."
                )
        self.viewer = make_vision_processor(source, args)
        special = BatchTokenizer(self.tokenizer, False, False).special
        self.renderer = ChatRenderer(self.tokenizer, special, note, prefers_parts=bool(self.viewer))
        self.pictures = self.viewer and ImageTokenizer(self.viewer, self.renderer, note)
        self.images = [self.read(name) for name in args.image or ()]
        self.model = AutoModelForCausalLM(source.with_options(args), args.dtype, device)
        print_device_summary(self.model.native)
        chosen = {name: getattr(args, name) for name in SamplingOptions.option_types()}
        self.options = {name: value for name, value in chosen.items() if value is not None}
        # These switch off what the model's generation_config.json asks for.
        off = [
            name
            for name, row in unsupported.GENERATION.items()
            if row.is_rejected and name in vars(args)
        ]
        self.options |= dict.fromkeys(off)
        if args.changed("temperature", "top_k", "top_p", "min_p"):
            self.options.setdefault("do_sample", True)
        torch.manual_seed(torch.seed() if args.seed is None else args.seed)

    def read(self, name: str) -> Any:
        if not self.viewer:
            raise InputError("this model reads only text. Leave out the image.")
        _, limits = self.viewer.processor, self.viewer.limits
        return image_io.decode(image_io.load_bytes(name, None, limits, note), limits)

    def insert_media(self, value: Any, fresh: list[Any]) -> Any:
        """A text or a chat, with a mark for each of some images."""
        if not (pictures := self.pictures):
            return value
        placer = MediaPlacer({"images": fresh}, lambda _: [pictures.part_for("image")], False)
        return placer.insert_media([value], lambda: pictures.marker_pattern)[0]

    def inputs(self, prompt: Any) -> dict[str, Any]:
        """From a text or a chat, which has marks for all images so far."""
        is_text = isinstance(prompt, str)
        if not is_text:
            prompt = self.renderer.render(
                Chat([], {"tools": None}), prompt, add_generation_prompt=True
            )
        if not self.pictures or not self.images:
            return {"input_ids": [self.tokenizer.encode(prompt, add_special_tokens=is_text)]}
        text = self.pictures.normalize_markers(prompt)
        try:
            given = {"text": [text], "images": [self.images], "add_special_tokens": is_text}
            return dict(self.pictures.viewer.processor(**given, return_tensors="pt"))
        except Exception as error:  # It may raise anything.
            raise InputError(f"the processor failed on this prompt: {error!r}") from error

    def speak(self, prompt: Any, **options: Any) -> dict[str, Any]:
        from transformers import TextStreamer

        def show(text: str, stream_end: bool = False) -> None:
            text = printable(text) if sys.stdout.isatty() else text
            print(text, end="\n" * stream_end, flush=True)

        streamer = TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = show
        options |= self.options | self.inputs(prompt)
        ids = self.model.generate(streamer=streamer, tokenizer=self.tokenizer, **options)
        new = ids[0, len(options["input_ids"][0]) :].tolist()
        return {"text": self.tokenizer.decode(new, skip_special_tokens=True), "token_ids": new}


def generate(args: commands.GenerateCommand) -> dict[str, Any]:
    speaker = Speaker(args)
    if speaker.tokenizer.chat_template:
        note("the prompt is continued as it is. `burnish chat --prompt` applies the chat template.")
    return speaker.speak(speaker.insert_media(args.prompt, speaker.images))


def typed_lines(sees: bool) -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        more = "/image FILE adds an image to it, " * sees
        info(f"Type a message. {more}/clear starts afresh, and Ctrl-D ends.")
    while True:
        print("> " * interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield convert("a message", line.rstrip("\r\n"), str)


def chat(args: commands.ChatCommand) -> dict[str, Any]:
    speaker = Speaker(args)
    known = getattr(speaker.model.generation_config, "eos_token_id", None)
    stops = stop_tokens(known, speaker.tokenizer.eos_token_id)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages, reply = list(opening), dict[str, Any](text="", token_ids=[])
    shown = 0  # of the images
    for text in typed_lines(bool(speaker.viewer)) if args.prompt is None else [args.prompt]:
        if text == "/clear":
            messages, speaker.images, shown = list(opening), [], 0
            continue
        try:
            if speaker.viewer and text.startswith("/image "):
                speaker.images.append(speaker.read(text.removeprefix("/image ").strip()))
                continue
            asked = speaker.insert_media(
                [{"role": "user", "content": text}], speaker.images[shown:]
            )
            reply = speaker.speak([*messages, *asked], eos_token_id=stops)
        except InputError as error:
            if args.prompt is not None or not sys.stdin.isatty():
                raise
            info(f"error: {error}")  # The conversation is worth more than one mistyped line.
            continue
        shown = len(speaker.images)
        messages += [*asked, {"role": "assistant", "content": reply["text"]}]
    return reply | {"messages": messages}
