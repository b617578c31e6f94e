"""Times bf16 against fp32 in Burnish itself, with the two runs alternating step by step.

On a CPU without bf16 instructions, bf16 should cost nothing. BURNISH_KERNELS=avx2 shows that on any
x86 machine.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

from harness.common import add_inputs, read_rows

from burnish import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--steps", type=int, default=8, help="timed steps of four examples")
    args = parser.parse_args()
    rows = read_rows(args.data)[: 4 * (args.steps + 1)]
    turns = {True: Semaphore(1), False: Semaphore(0)}

    def speeds(bf16: bool) -> list[float]:
        class TakingTurns(list[dict[str, float]]):
            def append(self, line: dict[str, float]) -> None:
                if "loss" in line:
                    super().append(line)
                    turns[not bf16].release()
                    turns[bf16].acquire()

        turns[bf16].acquire()
        try:
            with tempfile.TemporaryDirectory() as folder:
                options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "bf16": bf16}
                config = SFTConfig(folder, logging_steps=1, save_strategy="no", **options)
                trainer = SFTTrainer(args.model, config, train_dataset=rows)
                trainer.state.log_history = TakingTurns()
                trainer.train()
        finally:
            turns[not bf16].release(args.steps + 2)
        return [line["tokens_per_second"] for line in trainer.state.log_history[1:]]

    with ThreadPoolExecutor(2) as pool:
        bf16, fp32 = pool.map(speeds, [True, False])
    ratio = statistics.median(a / b for a, b in zip(bf16, fp32, strict=True))
    print(f"bf16 {statistics.median(bf16):.0f} tokens/s, fp32 {statistics.median(fp32):.0f}")
    print(f"Median ratio over the same rows: {ratio:.2f}")


if __name__ == "__main__":
    main()
