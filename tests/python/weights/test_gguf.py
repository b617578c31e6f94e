"""llama.cpp tokenizes and computes from a GGUF export as transformers does from its source."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import oracle
import pytest
import tiny
import torch
from hub_models import CHAT_MODEL, fetch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from zoo import rope

import burnish
from burnish.errors import InputError
from burnish.models.drift import PROBE_TEXTS
from burnish.weights.gguf_vocab import PRE_TOKENIZERS, SPACE

SEARCHED = f"{Path(__file__).parents[3] / 'build/llama.cpp/bin'}{os.pathsep}{os.environ['PATH']}"
TEXT = "The ferry left the harbour at 7, and by 8 the coast was a grey line behind it."
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32}
EXPERTS = {"moe_intermediate_size": 32}
BY_LAYER = {"full_attention": rope("linear", factor=8.0), "sliding_attention": rope(theta=90.0)}
MODELS = {
    **{f"llama{kind}": {} for kind in ("", "-biases", "-linear", "-yarn", "-llama3")},
    "llama-head-dim": {"head_dim": 32},
    "llama-tied": {"num_key_value_heads": 4},
    "mistral": {"sliding_window": 200, "head_dim": 16},
    "mixtral": {"sliding_window": None},
    "qwen2": {},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 64, "use_sliding_window": False},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**EXPERTS, "head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": []},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": BY_LAYER},
}


def llama_cpp(program, folder, text, *words):
    if (path := shutil.which(f"llama-{program}", path=SEARCHED)) is None:
        pytest.skip("llama.cpp is not installed: see `make llama.cpp`")
    (folder / "prompt.txt").write_text(text)
    command = [
        path,
        "-m",
        folder / "model.gguf",
        "-f",
        folder / "prompt.txt",
        "--no-escape",
        *words,
    ]
    done = subprocess.run(command, capture_output=True, timeout=120, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode()


def last_logits(folder, text):
    """The tokens that llama.cpp finds in the text, and its logits after them."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256"]
    llama_cpp("debug", folder, text, "--save-logits", "--logits-output-dir", folder, *exact)
    tokens = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32).tolist()
    return tokens, torch.from_numpy(np.fromfile(folder / "llamacpp-model.bin", np.float32))


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers(tiny_model, tmp_path, name):
    base = tiny_model(name, **SIZES | MODELS[name])
    result = burnish.export(base, tmp_path, quantization="f32")
    assert result["drift"]["max_logit_difference"] < 1e-4
    tokens, logits = last_logits(tmp_path, TEXT)
    assert tokens == tiny.tokenizer().encode(TEXT)
    expected = oracle.reference_forward(oracle.reference(base), tokens)[-1]
    # llama.cpp looks GELU up in a table of fp16 numbers.
    assert oracle.distance(logits, expected) < (2**-9 if "gemma" in name else 1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("kind", "error"), [("f16", 2**-12), ("bf16", 2**-9), ("q8_0", 2**-7), ("q4_0", 2**-3)]
)
def test_llama_cpp_runs_each_ggml_type(tiny_model, tmp_path, name, kind, error):
    base = tiny_model(name, **SIZES | MODELS[name])
    result = burnish.export(base, tmp_path, quantization=kind)
    assert error / 4 < result["drift"]["weight_error"] < error
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["blk.1.attn_q.weight"], types["output_norm.weight"]) == (kind.upper(), "F32")
    tokens, logits = last_logits(tmp_path, TEXT)
    expected = oracle.reference_forward(oracle.reference(base), tokens)[-1]
    # About 16 weights and inputs are rounded on the way, and their errors add in quadrature.
    assert oracle.distance(logits, expected) < 4 * error


def train_tokenizer(split):
    """Trains BPE on a few texts. `split` is a key of PRE_TOKENIZERS, or None for SentencePiece."""
    specials = ["<unk>", "<s>", "</s>"]
    if split is None:
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
        backend.train_from_iterator(
            PROBE_TEXTS[:2], trainers.BpeTrainer(special_tokens=specials + bytes_)
        )
        parsed = json.loads(backend.to_str())
        parsed |= {"added_tokens": parsed["added_tokens"][:3], "pre_tokenizer": None}
        backend = Tokenizer.from_str(json.dumps(parsed))
        spaces = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        backend.normalizer = normalizers.Sequence(spaces)
    else:
        known = {
            "words": pre_tokenizers.ByteLevel(add_prefix_space=False),
            "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            "digits": pre_tokenizers.Digits(individual_digits=True),
        }
        steps = [known.get(s) or pre_tokenizers.Split(Regex(s), "isolated") for s in split[0]]
        backend = Tokenizer(models.BPE(ignore_merges=split[1]))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet)
        backend.train_from_iterator(PROBE_TEXTS, trainer)
    names = dict(zip(("unk_token", "bos_token", "eos_token"), specials, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=not split, **names)


def with_tokenizer(tiny_model, folder, tokenizer):
    shutil.copytree(tiny_model("llama", **SIZES, vocab_size=1024, eos_token_id=2), folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "split", [*PRE_TOKENIZERS, None], ids=lambda key: PRE_TOKENIZERS.get(key, "sentencepiece")
)
def test_llama_cpp_tokenizes_as_the_tokenizer_does(tiny_model, tmp_path, split):
    base = with_tokenizer(tiny_model, tmp_path / "base", train_tokenizer(split))
    burnish.export(base, tmp_path / "out", format="gguf", check_tokens=0)
    rng, corpus = random.Random(0), " ".join(PROBE_TEXTS) + " It's 1234567 o'clock\r\n\n\t HeLLo 🙂"
    starts = [rng.randrange(len(corpus)) for _ in range(300)]
    text = corpus + "".join(corpus[start : start + rng.randint(1, 20)] for start in starts) + "."
    ids = json.loads(llama_cpp("tokenize", tmp_path / "out", text, "--ids"))
    assert ids == AutoTokenizer.from_pretrained(base).encode(text)


def test_a_tokenizer_that_llama_cpp_lacks_is_rejected(tiny_model, tmp_path):
    tokenizer = train_tokenizer(((r"\w{1,3}", "bytes"), False))
    base = with_tokenizer(tiny_model, tmp_path / "base", tokenizer)
    with pytest.raises(InputError, match="would tokenize text wrongly"):
        burnish.export(base, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


def test_the_file_has_the_template_the_stop_tokens_and_the_full_vocab(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    oracle.edit_json(base / "generation_config.json", eos_token_id=[tiny.PAD])
    burnish.export(base, tmp_path / "out", quantization="q4_0")
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tiny.CHATML
    stops = [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("eos", "eot")]
    assert stops == [tiny.EOS, tiny.PAD]
    assert len(fields["tokenizer.ggml.tokens"].contents()) == tiny.VOCAB_SIZE


def test_llama_cpp_gives_the_greedy_tokens_of_a_real_fine_tune(tmp_path):
    def chat(question, *completion):
        roles = zip(("user", "assistant"), (question, *completion), strict=False)
        return [{"role": role, "content": content} for role, content in roles]

    sums = [(a, 3 * a + 1) for a in range(2, 10)]
    rows = [{"messages": chat(f"Add {a} and {b}.", f"Arr! That be {a + b}.")} for a, b in sums]
    args = burnish.SFTConfig(
        tmp_path / "adapter", max_steps=12, learning_rate=3e-3, assistant_only_loss=True, bf16=False
    )
    lora = burnish.LoraConfig(target_modules="all-linear")
    trainer = burnish.SFTTrainer(fetch(CHAT_MODEL), args, train_dataset=rows, peft_config=lora)
    trainer.train()
    burnish.export(tmp_path / "adapter", tmp_path / "out", quantization="f16", check_tokens=64)
    tokenizer, completions = trainer.processing_class, []
    for question in ("Add 12 and 5.", "Why is the sky blue?", "Write a line about the sea."):
        text = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, tokenize=False
        )
        ids = torch.tensor([tokenizer.encode(text)])
        tokens = trainer.model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1] :]
        greedy = [
            "--temp",
            "0",
            "-n",
            "32",
            "-no-cnv",
            "--no-display-prompt",
            "--special",
            "-t",
            "1",
        ]
        # It drops one newline from the end of a file.
        completions.append(llama_cpp("completion", tmp_path / "out", text + "\n", *greedy))
        assert completions[-1].removesuffix("\n\n").removesuffix(
            " [end of text]\n"
        ) == tokenizer.decode(tokens)
    assert completions[0].startswith("Arr!")
    assert "[end of text]" in completions[0]
