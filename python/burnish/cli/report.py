"""`burnish report`: writes an HTML page about runs, with their completions of any prompts."""

from pathlib import Path
from typing import Any

from burnish.config.diagnostics import ReportCommand
from burnish.console import emit_notices, note, printable
from burnish.data.formats.messages import Chat
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.devices import pick_device
from burnish.hub import ModelSource
from burnish.logging.report.page import write_report
from burnish.models.auto import AutoModelForCausalLM
from burnish.tokenizer.auto import load_tokenizer


def _generate(folder: Path, args: ReportCommand) -> list[str | None]:
    """Decodes greedily, with the chat template if there is one. None if there is no model."""
    prompts = args.prompt or []
    if not prompts or not any(folder.glob("*model*.safetensors")):
        return [None] * len(prompts)
    source = ModelSource.find(folder, weights=True)
    tokenizer = load_tokenizer(source)
    model = AutoModelForCausalLM(source, "auto", pick_device(args.device))
    renderer = ChatRenderer(tokenizer, BatchTokenizer(tokenizer, False, False).special, note)
    completions: list[str | None] = []
    for prompt in prompts:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = renderer.render(Chat([], {"tools": None}), chat, add_generation_prompt=True)
        ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
        output = model.generate(**ids, max_new_tokens=args.max_new_tokens, do_sample=False)[0]
        completions.append(
            tokenizer.decode(output[ids["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    return completions


def run(args: ReportCommand) -> dict[str, Any]:
    emit_notices(*args.notices())
    folders = [Path(run).expanduser() for run in args.runs or []]
    page = (folders[0] if len(folders) == 1 else Path()) / "report.html"
    page = Path(args.output).expanduser() if args.output else page
    if args.output and (args.output.endswith("/") or page.is_dir()):
        page /= "report.html"
    per_prompt = zip(*(_generate(folder, args) for folder in folders), strict=True)
    generations = list(zip(args.prompt or [], per_prompt, strict=True))
    note(*write_report(folders, generations, page))
    print(printable(f"wrote {page}"))
    return {"output": str(page)}
