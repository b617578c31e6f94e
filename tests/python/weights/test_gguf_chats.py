"""llama.cpp's server tokenizes a chat exactly as training did, or else the export fails."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from tempfile import TemporaryDirectory

import gguf
import oracle
import pytest
import tokenizer_kinds as kinds
from test_gguf import SEARCHED
from tokenizers import AddedToken, processors

import burnish
from burnish.errors import InputError

WITH_BOS = "{{ bos_token }}" + kinds.CHATML
ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}"
    "{% endfor %}{{ '<|assistant|>\\n' }}"
)


def chats(count):
    texts = [f"a {text} b" for text in kinds.random_texts(3 * count) if "<" not in text]
    roles = ("user", "assistant", "user")
    starts = range(0, len(texts) - 2, 3)
    return [[{"role": r, "content": texts[i + k]} for k, r in enumerate(roles)] for i in starts]


@contextmanager
def served(folder):
    """Yields a function that posts to llama-server, which listens on a Unix socket."""
    if (program := shutil.which("llama-server", path=SEARCHED)) is None:
        pytest.skip("llama.cpp is not installed: see `make llama.cpp`")

    def post(path, **body):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(address)
            connection.request("POST", path, json.dumps(body))
            return json.load(connection.getresponse())

    with TemporaryDirectory() as place, (folder / "server.log").open("w") as log:
        address = f"{place}/server.sock"
        words = ["--host", address, "--jinja", "--offline", "--no-warmup", "-t", "1", "-c", "256"]
        command = [program, "-m", folder / "model.gguf", *words]
        with subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError):
                        if "tokens" in post("/tokenize", content="a"):
                            break
                    time.sleep(0.05)
                assert server.poll() is None, (folder / "server.log").read_text()[-2000:]
                yield post
            finally:
                server.kill()


def with_eos():
    backend = kinds.by_digits()
    backend.post_processor = processors.TemplateProcessing(
        "$A <|im_end|>", special_tokens=[("<|im_end|>", 4)]
    )
    return backend


def with_word(backend, **flags):
    backend.add_tokens([AddedToken("harbour", **flags)])
    return backend


SUPPORTED = {
    "digits": ("smollm", None, {}),
    "the template writes BOS": ("llama3", None, {"chat_template": WITH_BOS}),
    "the template writes no BOS": ("llama3", None, {}),
    "there is no BOS to write": ("smollm", None, {"chat_template": WITH_BOS, "bos_token": None}),
    "texts end in EOS": ("llama3", with_eos, {}),
    "a space after each marker": ("llama2", None, {"chat_template": ZEPHYR}),
    "a space after BOS": ("llama2", None, {"chat_template": WITH_BOS}),
    "a space only at the start": ("mistral", None, {"chat_template": WITH_BOS}),
    "an added word": ("mistral", lambda: with_word(kinds.sentencepiece("first")), {}),
}
UNSUPPORTED = {
    "a space at the start and not after markers": ("mistral", None, {"chat_template": ZEPHYR}),
    "a marker strips spaces": ("qwen", None, {}),
    "an added word takes a space": ("llama2", lambda: with_word(kinds.sentencepiece("legacy")), {}),
    "an added whole word": ("smollm", lambda: with_word(kinds.by_digits(), single_word=True), {}),
}


def exported(tiny_model, folder, case):
    kind, make, config = case
    base = kinds.model_with(tiny_model, folder / "base", kind, make and make(), **config)
    # llama.cpp looks for this in a model's name, which is its folder's.
    burnish.export(base, folder / "phi3-student", format="gguf", check_tokens=0)
    return burnish.AutoTokenizer.from_pretrained(base), folder / "phi3-student"


@pytest.mark.parametrize("name", SUPPORTED)
def test_the_server_tokenizes_chats_as_training_does(tiny_model, tmp_path, name):
    tokenizer, folder = exported(tiny_model, tmp_path, SUPPORTED[name])
    with served(folder) as post:
        for chat in chats(40):
            expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            prompt = post("/apply-template", messages=chat)["prompt"]
            assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected
        reply = post("/v1/chat/completions", messages=chat, max_tokens=1, logit_bias=[[4, 100]])
        assert reply["usage"]["prompt_tokens"] == len(expected)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_chat_that_llama_cpp_would_tokenize_otherwise_is_rejected(tiny_model, tmp_path, name):
    with pytest.raises(InputError, match=r"it would find the tokens .* where training had"):
        exported(tiny_model, tmp_path, UNSUPPORTED[name])


def test_a_templates_tokens_must_be_within_vocab_size(tiny_model, tmp_path):
    backend = kinds.by_digits()
    backend.add_special_tokens([f"<t{i}>" for i in range(400)])
    with pytest.raises(InputError, match="no embedding for '<t399>'"):
        exported(tiny_model, tmp_path, ("smollm", lambda: backend, {"chat_template": "<t399>"}))


def test_the_token_that_ends_a_turn_is_among_the_three_stops(tiny_model, tmp_path, capsys):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm", eos_token="</s>")
    (base / "special_tokens_map.json").unlink()
    oracle.edit_json(base / "generation_config.json", eos_token_id=[0, 1, 2, 4])
    burnish.export(base, tmp_path / "out", format="gguf", check_tokens=0)
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    stops = [fields[f"tokenizer.ggml.{n}_token_id"].contents() for n in ("eos", "eot", "eom")]
    assert stops == [2, 4, 0]
    assert "warning: GGUF holds three stop tokens" in capsys.readouterr().err
