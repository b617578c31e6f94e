"""Which of a hub model's files are fetched, and what a cache must hold to serve offline."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from huggingface_hub import HfApi, _snapshot_download, constants
from huggingface_hub.hf_api import RepoFile

import burnish
from burnish.errors import InputError
from burnish.hub import fetch

NAME, COMMIT = "owner/model", "c" * 40
# transformers fetches only the last.
EXTRA = ["trainer_state.json", "onnx/config.json", "original/model.safetensors"]
EXTRA += ["additional_chat_templates/tool_use.jinja"]


@pytest.fixture
def snapshot(tiny_model, tmp_path, monkeypatch):
    """Fetches a model into an empty cache from a mock hub, and then goes offline."""
    remote = shutil.copytree(tiny_model(), tmp_path / "remote")
    for name in EXTRA:
        (remote / name).parent.mkdir(exist_ok=True)
        (remote / name).write_text("{}")
    names = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
    folder = tmp_path / f"hub/models--owner--model/snapshots/{COMMIT}"

    def download(repo_id, filename, **_):
        (folder / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / filename, folder / filename)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with monkeypatch.context() as hub:
        listing = [RepoFile(path=name, size=1, oid="0" * 40) for name in names]
        hub.setattr(HfApi, "repo_info", lambda *_, **__: SimpleNamespace(sha=COMMIT))
        hub.setattr(HfApi, "list_repo_tree", lambda *_, **__: listing)
        hub.setattr(_snapshot_download, "hf_hub_download", download)
        assert fetch(NAME, weights=True) == folder
    return folder


def test_named_templates_are_the_only_files_fetched_from_folders(snapshot):
    assert [name for name in EXTRA[1:] if (snapshot / name).exists()] == EXTRA[-1:]
    templates = burnish.AutoTokenizer.from_pretrained(NAME).chat_template
    assert templates == {"default": tiny.CHATML, "tool_use": "{}"}


def test_the_files_that_transformers_fetches_are_enough_offline(snapshot):
    (snapshot / EXTRA[0]).unlink()
    with pytest.raises(OSError, match="incomplete"):
        huggingface_hub.snapshot_download(NAME, allow_patterns=EXTRA[0])
    assert burnish.AutoModelForCausalLM.from_pretrained(NAME).config.model_type == "llama"
    for name in ("model.safetensors", "generation_config.json"):
        (snapshot / name).unlink()
    assert burnish.AutoTokenizer.from_pretrained(NAME).eos_token_id == tiny.EOS
    with pytest.raises(InputError, match=r"could not be fetched.*model\.safetensors"):
        burnish.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.mark.parametrize("lost", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_partly_downloaded_tokenizer_is_not_used(snapshot, lost):
    (snapshot / lost).unlink()
    with pytest.raises(InputError, match=lost):
        burnish.AutoTokenizer.from_pretrained(NAME)
