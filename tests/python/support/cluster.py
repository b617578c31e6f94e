"""Ranks that stay up between tests, and run a test's function together."""

import multiprocessing
import os
import tempfile
import traceback

SECONDS = 120
PRELOADED = """burnish.cli.train burnish.trainers.sft burnish.trainers.dpo burnish.trainers.grpo
    pytest transformers.models.auto.tokenization_auto
    transformers.tokenization_utils_tokenizers"""


def _serve(rank, size, folder, cache, pipe):
    from burnish.distributed import launch

    os.environ.update(launch._rank_environment(rank, size, folder), BURNISH_CACHE=cache)
    import torch

    torch.set_num_threads(1)
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            pipe.send((True, function(*arguments, **keywords)))
        except Exception as error:
            pipe.send((False, f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))


class Failed(Exception):
    pass


class Cluster:
    def __init__(self, size):
        # Forked from one process that has done the imports, which take seconds each.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED.split())
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            given = rank, size, self.folder.name, os.environ["BURNISH_CACHE"], theirs
            self.processes.append(context.Process(target=_serve, args=given, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        self.is_healthy, self.calls = True, 0

    @property
    def is_spent(self):
        """Whether to replace it. Each mesh leaks Gloo threads, which wake 100 times a second."""
        return not self.is_healthy or self.calls * len(self.pipes) >= 32

    def __call__(self, function, *arguments, **keywords):
        """Returns each rank's result. After an error on all ranks, they can be reused."""
        self.is_healthy, self.calls, replies = False, self.calls + 1, []
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        for rank, pipe in enumerate(self.pipes):
            errors = [text for done, text in replies if not done]
            assert pipe.poll(20 if errors else SECONDS), f"rank {rank} hangs. {errors}"
            replies.append(pipe.recv())
        errors = [text for done, text in replies if not done]
        self.is_healthy = len(errors) in (0, len(replies))
        assert self.is_healthy, errors
        if errors:
            raise Failed(errors[0])
        return [result for _, result in replies]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
