import json
import os
from functools import cache

import pytest
import tiny

# Tests import torch first. Its threads would spin for long, which crawls on shared cores.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["BURNISH_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(name, **config_changes)` gives the folder of a model in `tiny.MODELS`.

    Tests share these folders, so copy one before changing it.
    """
    folders = {}

    def folder(name="llama", **changes):
        key = json.dumps([name, changes], sort_keys=True)
        if key not in folders:
            folders[key] = tiny.save(name, tmp_path_factory.mktemp(name), **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The same for a name in `vision_models.MODELS`."""
    import vision_models

    return cache(lambda name: vision_models.save(name, tmp_path_factory.mktemp(name)))
