"""Times and profiles whole steps of each workload, on Burnish alone or beside its peers.

Each run has a process of its own, so a crash, a hang or a lack of memory loses no other.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from multiprocessing import forkserver, get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpu import tables
from gpu.common import (
    Record,
    Results,
    add_inputs,
    argument_parser,
    error_text,
    versions,
    write_json,
)
from gpu.meter import Finished, Meter
from gpu.workloads import FIRST, MAIN, MORE, WORKLOADS, Workload
from harness.common import read_rows

PROCESSES = get_context("forkserver")
# The runs that import while another has the device. A peer's imports outlast a short run.
WAITING = max(1, min(3, len(os.sched_getaffinity(0)) // 4))


def serve(
    go: Connection, args: argparse.Namespace, work: Workload, contender: str, folder: Path
) -> None:
    with (folder / "log").open("w", encoding="utf-8") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if contender.startswith("burnish"):
        options = json.loads(contender.removeprefix("burnish") or "{}")
        run = partial(import_module("gpu.burnish_runner").run, options=options, plans=args.plans)
    else:
        runner, settings = import_module("gpu.peer_runner"), set(contender.split("+")[1:])
        runner.preload(work, settings)
        run = partial(runner.run, settings=settings)
    go.recv()
    meter = Meter(args.device, work, not args.no_profile, folder / "record.json")
    try:
        run(work, meter)
        meter.note(error="it ended before its last step")
    except Finished:
        pass
    except Exception as error:
        traceback.print_exc()
        meter.note(error=error_text(error))
    sys.stdout.flush()
    os._exit(0)  # Freeing a large model tensor by tensor takes seconds.


class Run:
    """A process that imports what it needs at once, and takes the device only in `measure`."""

    def __init__(self, args: argparse.Namespace, work: Workload, contender: str) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        (self.folder / "log").touch()
        self.waiting, self.go = PROCESSES.Pipe(duplex=False)
        given = self.waiting, args, work, contender, self.folder
        self.process = PROCESSES.Process(target=serve, args=given)
        self.process.start()

    def measure(self, limit: float) -> Record:
        """What was measured before a failure is kept beside its `error`."""
        self.go.send(None)
        self.process.join(limit)
        status = self.process.exitcode
        log = (self.folder / "log").read_text(encoding="utf-8", errors="replace")
        print(log, end="", flush=True)
        path = self.folder / "record.json"
        record: Record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        if status is None:
            record["error"] = f"stopped after {limit:.0f} s"
        elif status != 0:
            last_line = log.strip().rpartition("\n")[2]
            record["error"] = f"its process ended with status {status}: {last_line}"
        elif fallback := next((s for s in log.splitlines() if "failed its check" in s), None):
            record.setdefault("error", fallback[fallback.find("Burnish") :])
        return record

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.scratch.cleanup()


def contenders(args: argparse.Namespace, work: Workload) -> list[str]:
    ours = ["burnish", *(f"burnish {json.dumps(options)}" for options in args.variants)]
    named = {"best": work.peers[:1], "all": work.peers}
    peers = [peer for word in args.peers for peer in named.get(word, [word]) if work.takes(peer)]
    # Liger's kernels need a GPU.
    peers = [peer for peer in peers if args.device == "cuda" or "liger" not in peer]
    return list(dict.fromkeys(ours * (not args.only_peers) + peers))


def options_of(text: str) -> dict[str, Any]:
    if not isinstance(options := json.loads(text), dict):
        raise ValueError(text)
    return options


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    names = ["main", "more", *WORKLOADS]
    add("--workloads", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    add("--short", action="store_true", help=f"on a few layers; by default {', '.join(FIRST)}")
    add("--peers", nargs="+", default=[], help="best, all, or such as transformers+liger+compile")
    add("--only-peers", action="store_true", help="leave Burnish out")
    add(
        "--variants",
        nargs="+",
        type=options_of,
        default=[],
        help="more runs, with these JSON options",
    )
    add("--steps", type=int, help="that are timed in each run (3; 20 on GSM8K)")
    add("--rounds", type=int, default=1, help="every second one is in reverse order")
    add("--run-seconds", type=float, default=120, help="after which a run is stopped")
    add("--no-profile", action="store_true")
    add(
        "--plans",
        nargs="*",
        choices=["sheet", "measured"],
        default=["sheet"],
        help="`burnish plan` from the card's data sheet, or its measured speeds (3 s for each run)",
    )
    add_inputs(parser, required=False)
    args = parser.parse_args()
    words = args.workloads or (FIRST if args.short else ["main"])
    groups = {"main": list(MAIN), "more": list(MORE)}
    args.workloads = [name for word in words for name in groups.get(word, [word])]
    for peer in set(args.peers) - {"best", "all"}:
        if not any(WORKLOADS[name].takes(peer) for name in args.workloads):
            parser.error(f"none of these workloads has the peer {peer}. See docs/hardware.md.")
    if args.rounds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --rounds must be positive")
    if bool(args.data) != bool(args.tokenizer):
        parser.error("--data and --tokenizer go together")
    return args


def prepared(args: argparse.Namespace, work: Workload) -> Workload:
    work = replace(work.short() if args.short else work, steps=args.steps or work.steps)
    if args.device == "cpu":
        work = work.tiny()
    if work.kind == "chat":
        tokenizer = import_module("burnish").AutoTokenizer.from_pretrained(args.tokenizer)
        work = work.with_rows(read_rows(args.data), tokenizer)
    return work


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + args.seconds
    # CUDA does not survive a fork, and of these only torch is known not to start it on import.
    peers_too = args.device == "cpu" and args.peers
    PROCESSES.set_forkserver_preload(["torch", *["peft", "transformers.trainer"] * bool(peers_too)])
    forkserver.ensure_running()  # It imports while this process tokenizes.
    skipped = [name for name in args.workloads if WORKLOADS[name].kind == "chat" and not args.data]
    notes = [f"{name}: skipped, as it needs --data and --tokenizer" for name in skipped]
    works = {
        name: prepared(args, WORKLOADS[name]) for name in args.workloads if name not in skipped
    }
    results: Results = {name: {c: {} for c in contenders(args, works[name])} for name in works}
    turns = [
        (name, contender)
        for name, cells in results.items()
        for number in range(args.rounds)
        for contender in list(cells)[:: -1 if number % 2 else 1]
    ]
    title = f"Whole steps{' on a few layers' * args.short}"
    if args.peers:
        title += "; " + versions(
            "transformers", "trl", "peft", "liger-kernel", "bitsandbytes", "fla-core"
        )

    def publish() -> str:
        table = "\n".join([title, *tables.table(results, works), *notes])
        if args.out:
            described = {name: asdict(replace(work, rows=())) for name, work in works.items()}
            about = {"title": title, "workloads": described}
            texts = {"table": table, "profiles": f"\n#### {title}\n{tables.profiles(results)}"}
            write_json(args.out, about | texts | {"results": results})
        return table

    runs: list[Run] = []
    try:
        for index, (name, contender) in enumerate(turns):
            coming = turns[index + len(runs) : index + 1 + WAITING]
            runs += [Run(args, works[w], c) for w, c in coming]
            if (left := deadline - time.monotonic()) <= 0:
                break
            earlier = results[name][contender]
            if "error" not in earlier:
                print(f"## {name}, {contender}; {left:.0f} s left", flush=True)
                record = runs[0].measure(min(left, args.run_seconds))
                for key in ("seconds", "tokens"):
                    record[key] = earlier.get(key, []) + record.get(key, [])
                if time.monotonic() > deadline:
                    record.pop("error", None)  # A lack of time is no failure.
                results[name][contender] = earlier | record
                publish()
            runs.pop(0).close()
    finally:
        for run in runs:
            run.close()
    print(publish())
    cells = [(name, cell) for row in results.values() for name, cell in row.items()]
    if any("error" in cell for name, cell in cells if tables.is_ours(name)):
        sys.exit("A run of Burnish failed.")
    if any(tables.wrong_losses(works[name], row) for name, row in results.items()):
        sys.exit("Burnish's loss is unlike the peers', so its speed does not count.")
    if not any(cell.get("seconds") for _, cell in cells):
        sys.exit("Nothing was measured.")


if __name__ == "__main__":
    main()
