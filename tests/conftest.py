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


@pytest.fixture
def burnish(capsys):
    from burnish.cli.main import main

    def run(*words, status=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in words and not status else out, err

    return run


@pytest.fixture(scope="module")
def ranks():
    """`ranks(4)(function, ...)` runs a function of `layouts` on four ranks.

    A process keeps its first backend, so each backend has ranks of its own.
    """
    from cluster import Cluster

    clusters = {}

    def of_size(size, backend="gloo"):
        for other in [key for key, c in clusters.items() if c.is_spent or size != key[0] > 4]:
            clusters.pop(other).close()
        if (size, backend) not in clusters:
            clusters[size, backend] = Cluster(size)
        return clusters[size, backend]

    yield of_size
    for cluster in clusters.values():
        cluster.close()


@pytest.fixture(scope="session")
def folder_of(tiny_model):
    from layouts import MODELS

    return lambda name: str(tiny_model(MODELS[name][0], **MODELS[name][1]))


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """`layouts.train` in this process, once for each set of arguments."""
    from layouts import train

    found = {}

    def result(method, model, **options):
        key = json.dumps([method, model, options], sort_keys=True)
        if key not in found:
            found[key] = train(method, model, tmp_path_factory.mktemp("alone"), **options)
        return found[key]

    return result
