"""`burnish chat`."""

import sys
from collections.abc import Iterator
from typing import Any

from burnish.cli.generate import StreamingGenerator
from burnish.config import commands
from burnish.config.values import convert
from burnish.console import info
from burnish.errors import InputError
from burnish.models.generation import stop_tokens


def _read_messages(takes_images: bool) -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        more = "/image FILE adds an image to it, " * takes_images
        info(f"Type a message. {more}/clear starts over, and Ctrl-D exits.")
    while True:
        print("> " * interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield convert("a message", line.rstrip("\r\n"), str)


def run(args: commands.ChatCommand) -> dict[str, Any]:
    generator = StreamingGenerator(args)
    configured = getattr(generator.model.generation_config, "eos_token_id", None)
    stops = stop_tokens(configured, generator.tokenizer.eos_token_id)
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages, reply = list(system), dict[str, Any](text="", token_ids=[])
    images_used = 0
    for text in _read_messages(bool(generator.vision)) if args.prompt is None else [args.prompt]:
        if text == "/clear":
            messages, generator.images, images_used = list(system), [], 0
            continue
        try:
            if generator.vision and text.startswith("/image "):
                generator.images.append(generator.load_image(text.removeprefix("/image ").strip()))
                continue
            turn = generator.insert_media(
                [{"role": "user", "content": text}], generator.images[images_used:]
            )
            reply = generator.complete([*messages, *turn], eos_token_id=stops)
        except InputError as error:
            if args.prompt is not None or not sys.stdin.isatty():
                raise
            info(f"error: {error}")  # One bad line should not end the conversation.
            continue
        images_used = len(generator.images)
        messages += [*turn, {"role": "assistant", "content": reply["text"]}]
    return reply | {"messages": messages}
