"""Runs the commands and programs in docs/ as they are written, on a few rows of sample data.

Each page gets a new folder with the files and models that its examples name.

Usage: docs_check.py [PAGE ...]
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.S)
# Commands that leave something out, or need a cluster.
ELSEWHERE = re.compile(r"\.\.\.|--nnodes")
# What a fragment takes for granted, by a name in it.
PRELUDES = {
    "FusedLinearDPOLoss": "import torch, transformers\n"
    f"model = reference_model = transformers.AutoModelForCausalLM.from_pretrained('{MODEL}')\n"
    "hidden = reference_hidden = torch.randn(2, 5, 576, dtype=model.dtype)\n"
    "targets = torch.randint(100, (2, 5))\n",
    "AutoProcessor": "from PIL import Image\n"
    "prompt, image = '<image>What?', Image.open('page.png')\n",
}
# Models that pages go on from, and the commands that make them.
RUNS = {
    "base": f"export --model_name_or_path {MODEL}",
    "adapter": "sft --config run.yaml --save_steps 1",
    "model": f"sft --model_name_or_path {MODEL} --dataset_name train.jsonl",
}
MADE_BY = {
    "out/adapter": "adapter",
    "path/to/adapter": "adapter",
    "out/checkpoint-500": "adapter/checkpoint-1",
    "path/to/base": "base",
    "path/to/maths": "model",
    "path/to/teacher": "model",
    "out/mine out/python": "model",
}


def blocks_of(page: str) -> list[tuple[str, str]]:
    return BLOCK.findall((ROOT / "docs" / f"{page}.md").read_text())


def write_inputs(page: str, folder: Path) -> None:
    lines = (ROOT / "examples/demo/train.jsonl").read_text().splitlines()[:8]
    chats = [json.loads(line)["messages"] for line in lines]
    other = [{"role": "assistant", "content": "No."}]
    rows: dict[str, list[dict[str, object]]] = {
        "pairs": [{"prompt": c[:1], "chosen": c[1:], "rejected": other} for c in chats],
        "labelled": [
            {"prompt": c[:1], "completion": c[1:], "label": i % 2 == 0} for i, c in enumerate(chats)
        ],
        "questions": [{"prompt": "2 + 2 =", "solution": 4}],
        "rows": [{"messages": c, "images": ["page.png"]} for c in chats[:2]],
    }
    for name in ("train", "examples/demo/train", "examples/demo/test"):
        rows[name] = [{"messages": chat} for chat in chats]
    files = {f"{name}.jsonl": "\n".join(map(json.dumps, own)) for name, own in rows.items()}
    files["sums.csv"] = "question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(12))
    files["books/a.txt"] = "\n".join(chat[1]["content"] for chat in chats)
    files["my_rewards.py"] = next(text for _, text in blocks_of("methods") if "def brevity" in text)
    configs = [text for kind, text in blocks_of(page) + blocks_of("usage") if kind == "yaml"]
    files["run.yaml"] = files["merge.yaml"] = configs[0]
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    Image.new("RGB", (96, 64), "white").save(folder / "page.png")
    corpus = ROOT / "tests/fixtures/megatron/uint16.idx"
    shutil.copy(corpus, folder / "corpus_text_document.idx")
    small_ids = bytes(byte % 64 for byte in corpus.with_suffix(".bin").read_bytes())
    (folder / "corpus_text_document.bin").write_bytes(small_ids)


def examples_of(page: str) -> Iterator[str]:
    """As shell commands."""
    for kind, text in blocks_of(page):
        if kind == "sh" and "#SBATCH" not in text:
            for line in text.replace("\\\n", "").splitlines():
                if line.startswith(("burnish ", "torchrun ")) and not ELSEWHERE.search(line):
                    yield line
        elif kind == "python":
            prelude = "".join(own for name, own in PRELUDES.items() if name in text)
            yield f"python - <<'END'\n{prelude}{text}END"


class Checker:
    def __init__(self, folder: Path) -> None:
        self.earlier = folder / "earlier"
        write_inputs("usage", self.earlier)
        self.failures = 0

    def run(self, command: str, folder: Path) -> None:
        start = time.monotonic()
        done = subprocess.run(
            command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        verdict = "FAILED" if done.returncode else "passed"
        shown = " ".join(command.split())[:120]
        print(f"{verdict} in {time.monotonic() - start:3.0f} s: {shown}", flush=True)
        if done.returncode:
            print(done.stdout[-2000:], flush=True)
            self.failures += 1

    def lend(self, made: str, to: Path) -> None:
        run = made.split("/")[0]
        if not (self.earlier / run).exists():
            self.run(f"burnish {RUNS[run]} --output_dir {run}", self.earlier)
        shutil.copytree(self.earlier / made, to, dirs_exist_ok=True)

    def check(self, page: str, folder: Path) -> None:
        write_inputs(page, folder)
        text = "".join(text for _, text in blocks_of(page))
        for names, made in MADE_BY.items():
            for name in names.split() if names in text else ():
                self.lend(made, folder / name)
        for command in examples_of(page):
            for shared in ("out/pirate-lora", "out/grpo"):  # by examples that are alternatives
                shutil.rmtree(folder / shared, ignore_errors=True)
            if "--resume_from_checkpoint true" in command:
                self.lend("adapter/checkpoint-1", folder / "out/pirate-lora/checkpoint-1")
            self.run(command, folder)


def main() -> int:
    with tempfile.TemporaryDirectory() as outer:
        checker = Checker(Path(outer))
        for page in sys.argv[1:] or sorted(path.stem for path in ROOT.glob("docs/*.md")):
            with tempfile.TemporaryDirectory() as folder:
                checker.check(page, Path(folder))
    return int(checker.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
