"""Each adapter type computes what PEFT's does, and each library reads the other's files."""

import functools
import json
import shutil

import adapters
import layouts
import oracle
import peft
import pytest
import tiny
import torch
from adapters import (
    ALL,
    DORA,
    EMBEDDINGS,
    IDS,
    KINDS,
    LOKR,
    LORA,
    PISSA,
    PREFIX,
    ROWS,
    TOKENS,
    VERA,
)
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file, save_file

import burnish
from burnish._native import engine
from burnish.config.sft import SFTCommand
from burnish.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
each_kind = pytest.mark.parametrize(("name", "settings"), KINDS.values(), ids=KINDS)


def stored(folder):
    return load_file(folder / "adapter_model.safetensors")


@each_kind
def test_an_adapter_from_peft_gives_pefts_gradients(tiny_model, tmp_path, name, settings):
    theirs = adapters.from_peft(tiny_model(name), tmp_path / "theirs", settings)
    model = engine.Model(str(tiny_model(name)), adapter=tmp_path / "theirs")
    adapters.assert_matches(model, theirs)
    model.save(str(tmp_path / "again"))
    again = adapters.load_in_peft(tiny_model(name), tmp_path / "again")
    adapters.assert_same_logits(model.logits(IDS), adapters.step(again)[0])


@each_kind
def test_peft_loads_a_trained_adapter(tiny_model, tmp_path, name, settings, recwarn):
    model = adapters.trained(tiny_model(name), tmp_path, settings)
    loaded = peft.PeftModel.from_pretrained(oracle.reference(tiny_model(name)), tmp_path)
    assert not [warning for warning in recwarn if "missing" in str(warning.message).lower()]
    with torch.no_grad():
        logits = torch.cat([oracle.reference_forward(loaded, ids) for ids in IDS])
    adapters.assert_same_logits(model.logits(IDS), logits)
    again = engine.Model(str(tiny_model(name)), adapter=tmp_path)
    adapters.assert_matches(again, adapters.load_in_peft(tiny_model(name), tmp_path))


@pytest.mark.parametrize("kind", adapters.MERGEABLE)
def test_a_new_adapter_is_the_identity_and_gets_gradients(tiny_model, kind):
    name, settings = KINDS[kind]
    model = adapters.new_adapter(tiny_model(name), settings)
    adapters.assert_same_logits(model.logits(IDS), oracle.load(tiny_model(name)).logits(IDS))
    ours = oracle.gradients(model, oracle.dataset(ROWS))[1]
    theirs = peft.get_peft_model(oracle.reference(tiny_model(name)), adapters.config_of(settings))
    learning = {key for key, grad in adapters.step(theirs.eval())[2].items() if grad.any()}
    assert {key for key, grad in ours.items() if grad.any()} == learning


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_200"])
def test_pissa_starts_from_pefts_factors(tiny_model, start):
    ours = adapters.new_adapter(
        tiny_model(), {**PISSA, **ALL, "init_lora_weights": start}
    ).state_dict()
    theirs = peft.get_peft_model(oracle.reference(tiny_model()), adapters.config_of(PISSA | ALL))
    factors = peft.get_peft_model_state_dict(theirs)
    for name in (name for name in factors if "lora_A" in name):
        other = name.replace("lora_A", "lora_B")
        for key, dim in ((name, 1), (other, 0)):
            assert oracle.distance(ours[key].norm(dim=dim), factors[key].norm(dim=dim)) < 1e-3
        if start == "pissa":  # Singular vectors with nearly equal values converge slowly.
            assert oracle.distance(ours[other] @ ours[name], factors[other] @ factors[name]) < 1e-3


@each_kind
def test_a_stopped_run_resumes_to_the_same_bits(tiny_model, tmp_path, name, settings):
    data = oracle.dataset(ROWS)
    options = {"max_steps": 3, "learning_rate": 0.02, "weight_decay": 0.1}
    oracle.train(
        adapters.new_adapter(tiny_model(name), settings), data, tmp_path / "whole", **options
    )
    for more in ({"stop_at": 1}, {"resume_from_checkpoint": "true"}):
        model = adapters.new_adapter(tiny_model(name), settings)
        oracle.train(model, data, tmp_path / "parts", **options, **more)
    oracle.assert_same_bits(stored(tmp_path / "parts"), stored(tmp_path / "whole"))
    again = engine.Model(str(tiny_model(name)), adapter=tmp_path / "whole")
    adapters.assert_same_logits(again.logits(IDS), model.logits(IDS))


def bf16_errors(base, folder, settings, seed):
    """The error of our bf16 gradients, and of autocast's, relative to fp32."""
    folder /= str(seed)
    adapters.trained(base, folder, settings, seed=seed)
    model, data = engine.Model(str(base), adapter=folder), oracle.dataset(ROWS)
    exact = oracle.gradients(model, data)[1]
    model.set_dtype("bfloat16")
    in_bf16 = oracle.gradients(model, data, grad_accum_dtype="bf16")[1]
    theirs = adapters.load_in_peft(base, folder)
    with torch.autocast("cpu"):
        autocast = adapters.step(theirs)[2]
    *flat, expected = (
        torch.cat([grads[key].flatten() for key in exact]) for grads in (in_bf16, autocast, exact)
    )
    return [oracle.distance(found, expected) for found in flat]


@each_kind
def test_bf16_and_recomputing_give_the_same_gradients(tiny_model, tmp_path, name, settings):
    adapters.trained(tiny_model(name), tmp_path, settings)
    model, data = engine.Model(str(tiny_model(name)), adapter=tmp_path), oracle.dataset(ROWS)
    exact = oracle.gradients(model, data)[1]
    recomputed = {"gradient_checkpointing": True, "micro_batch_tokens": 64}
    oracle.assert_close(oracle.gradients(model, data, **recomputed)[1], exact)
    if "moe" in name:  # In bf16, some tokens go to other experts.
        return
    errors = functools.cache(functools.partial(bf16_errors, tiny_model(name), tmp_path, settings))
    # As for LoRA: 192 roundings, whose errors add in quadrature. Large logits increase that, and
    # autocast's error is then the bound. Either error varies by 10% from one adapter to the next.
    excess = (ours - autocasts for ours, autocasts in map(errors, range(8)))
    assert errors(0)[0] < 2**-8 * 192**0.5 or sum(excess) < 0


@pytest.mark.parametrize("kind", ["dora", "lokr", "vera", "embeddings", "tokens", "prefix-window"])
def test_generation_matches_a_full_forward_pass(tiny_model, tmp_path, kind):
    name, settings = KINDS[kind]
    model = adapters.trained(tiny_model(name), tmp_path, settings)
    prompts = [IDS[0], IDS[3], IDS[0]]
    completions = oracle.generate(model, prompts, max_new_tokens=9)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert (
            model.logits([prompt + completion])[len(prompt) - 1 : -1].argmax(1).tolist()
            == completion
        )


def test_doras_magnitude_applies_after_dropout(tiny_model, tmp_path):
    """With nearly everything dropped, PEFT's DoRA equals the base, whatever its magnitudes."""
    adapters.from_peft(tiny_model(), tmp_path, {**DORA, "lora_dropout": 1 - 1e-7})
    data = oracle.dataset([ROWS[0]])
    loss = oracle.gradients(engine.Model(str(tiny_model()), adapter=tmp_path), data)[0]
    assert loss == pytest.approx(oracle.gradients(oracle.load(tiny_model()), data)[0], rel=1e-5)
    theirs = adapters.from_peft(tiny_model(), tmp_path, {**DORA, "lora_dropout": 1e-7})
    adapters.assert_matches(engine.Model(str(tiny_model()), adapter=tmp_path), theirs)


def test_lora_plus_takes_the_steps_of_pefts_optimizer(tiny_model, tmp_path):
    theirs = adapters.from_peft(
        tiny_model("qwen2"), tmp_path / "start", EMBEDDINGS | {"bias": "all"}
    )
    model = engine.Model(str(tiny_model("qwen2")), adapter=tmp_path / "start")
    rates = {"loraplus_lr_ratio": 8, "loraplus_lr_embedding": 3e-4}
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"max_steps": 2, "adam_epsilon": 1e-5}
    oracle.train(model, oracle.dataset(ROWS), tmp_path / "out", **options, **rates)
    optimizer = create_loraplus_optimizer(theirs, torch.optim.AdamW, lr=1e-3, eps=1e-5, **rates)
    named = {
        adapters.checkpoint_name(name.replace(".default.", ".")): parameter
        for name, parameter in theirs.named_parameters()
        if parameter.requires_grad
    }
    for _ in range(2):
        for name, grad in adapters.step(theirs)[2].items():
            named[name].grad = grad
        optimizer.step()
    start, ours = stored(tmp_path / "start"), model.state_dict()
    changes = [{name: end[name].detach() - start[name] for name in named} for end in (ours, named)]
    oracle.assert_close(*changes, 2e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str
)
def test_new_tokens_train_and_are_served(tiny_model, tmp_path, name, settings):
    tokens = [f"<new{n}>" for n in range(11)]  # The first eight take spare rows.
    rows = [{"text": f"{word} is {word}"} for word in tokens]
    options = {"new_special_tokens": tokens, "special_tokens_in_text": "allow", "max_steps": 30}
    options["learning_rate"] = 0.03
    trainer = layouts.make("SFT", tiny_model(name), tmp_path, settings, rows, **options)
    trainer.train()
    ids = trainer.processing_class(rows[-1]["text"])["input_ids"]
    assert ids[0] >= tiny.VOCAB_SIZE
    logits = trainer.model(torch.tensor([ids])).logits[0]
    assert logits[-2].argmax() > tiny.EOS
    again = burnish.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapters.assert_same_logits(again(torch.tensor([ids])).logits[0], logits)
    base = oracle.reference(tiny_model(name))
    base.resize_token_embeddings(len(trainer.processing_class))
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    adapters.assert_same_logits(oracle.reference_forward(theirs, ids), logits)


@pytest.mark.parametrize(("name", "size"), [("llama", 270), ("qwen3", 270), ("llama", 260)])
def test_embeddings_that_peft_resized_are_kept(tiny_model, tmp_path, name, size):
    base = oracle.reference(tiny_model(name))
    base.resize_token_embeddings(size, mean_resizing=False)
    theirs = adapters.perturb(peft.get_peft_model(base, adapters.config_of(TOKENS)))
    theirs.save_pretrained(tmp_path / "theirs")
    model = engine.Model(str(tiny_model(name)), adapter=tmp_path / "theirs")
    adapters.assert_matches(model, theirs)
    model.save(str(tmp_path / "ours"))
    ours, expected = stored(tmp_path / "ours"), stored(tmp_path / "theirs")
    if base.config.tie_word_embeddings:  # PEFT repeats the embedding's rows for the head.
        del expected["base_model.model.lm_head.token_adapter.trainable_tokens_delta"]
    oracle.assert_same_bits(ours, expected)


def test_an_untrained_eos_can_be_made_trainable(tmp_path):
    source = tiny.build("llama")
    source.lm_head.weight.data[-5:] = source.lm_head.weight.data[tiny.EOS].clone()
    source.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match=r"--adapter_config '(.*)'") as rejection:
        layouts.make("SFT", tmp_path / "base", tmp_path / "out", {})
    suggestion = json.loads(str(rejection.value).split("'")[1])
    layouts.make("SFT", tmp_path / "base", tmp_path / "out", suggestion).train()
    rows = stored(tmp_path / "out")["base_model.model.lm_head.token_adapter.trainable_tokens_delta"]
    assert not torch.equal(rows[0], source.lm_head.weight[tiny.EOS])


@pytest.mark.parametrize("method", ["DPO", "GKD", "GRPO"])
@pytest.mark.parametrize("kind", ["embeddings", "tokens", "prefix"])
def test_other_methods_train_the_adapter(tiny_model, tmp_path, method, kind):
    """Checks the gradient by finite differences: the derivative along it must equal its norm."""
    name, settings = KINDS[kind]
    adapters.trained(tiny_model(name), tmp_path / "start", settings)
    given = {"GKD": {"trainer": {"teacher_model": tiny_model("qwen2")}, "lmbda": 0}}.get(method, {})
    trainer = layouts.make(method, tmp_path / "start", tmp_path / "out", **given)
    if method == "GRPO":
        trainer.train()
        before, after = stored(tmp_path / "start"), stored(tmp_path / "out")
        assert all(not torch.equal(before[key], after[key]) for key in before)
        return
    grads = trainer._method.gradients("{}")[1]
    norm = sum(grad.square().sum() for grad in grads.values()).sqrt().item()

    def loss_at(step):
        shifted = {key: value + step / norm * grads[key] for key, value in start.items()}
        save_file(shifted, tmp_path / "start/adapter_model.safetensors")
        more = {"ref_model": tmp_path / "reference"} if method == "DPO" else {}
        own = given | {"trainer": given.get("trainer", {}) | more}
        perturbed = layouts.make(method, tmp_path / "start", tmp_path / "out", **own)
        return perturbed._method.gradients("{}")[0]["loss"]

    shutil.copytree(tmp_path / "start", tmp_path / "reference")
    start = {key: value.clone() for key, value in stored(tmp_path / "start").items()}
    assert (loss_at(0.003) - loss_at(-0.003)) / 0.006 == pytest.approx(norm, rel=0.02)


@pytest.mark.parametrize(
    ("mesh", "kind"),
    [
        *(
            ("d2 z3", kind)
            for kind in ("dora", "pissa", "vera", "prefix", "embeddings-tied", "tokens")
        ),
        *(("p2", kind) for kind in ("dora", "vera", "embeddings-tied", "saved-head", "tokens")),
        *(("t2", kind) for kind in ("pissa", "saved", "saved-blocks")),
        ("c2", "lokr"),
        ("d2 z1", "biases"),
    ],
)
def test_several_ranks_train_and_save_as_one_does(ranks, alone, tiny_model, tmp_path, mesh, kind):
    name, settings = KINDS[kind]
    size, layout = layouts.layout(mesh)
    given = {"trainer": {"peft_config": settings}, **layouts.STABLE_ADAM}
    ours = ranks(size)(layouts.train, "SFT", str(tiny_model(name)), tmp_path, **given | layout)[0]
    expected = alone("SFT", str(tiny_model(name)), **given)
    if kind != "pissa":  # Its factors' signs are arbitrary.
        layouts.assert_same(ours, expected)
    loaded = engine.Model(str(tiny_model(name)), adapter=tmp_path)
    one = layouts.make("SFT", tiny_model(name), tmp_path / "one", **given)
    one.train()
    adapters.assert_same_logits(loaded.logits(IDS), one.model.native.logits(IDS))
    assert stored(tmp_path).keys() == stored(tmp_path / "one").keys()


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama", {**DORA, **EMBEDDINGS}, "modules_to_save"),
        ("llama", {**DORA, "lora_bias": True}, "use_dora"),
        ("llama", {**PISSA, "r": 21}, "exceeds 20"),
        ("llama", {**LORA, "init_lora_weights": "eva"}, "init_lora_weights"),
        ("llama", {**LORA, "init_lora_weights": "pissa_niter_x"}, "iterations"),
        ("llama", {**LORA, "modules_to_save": ["classifier"]}, "classifier"),
        ("llama", {**LORA, **ALL, "layers_to_transform": 0}, "layers_to_transform"),
        ("llama", {**LORA, "layers_to_transform": [7]}, "no layer"),
        ("llama", {**LORA, "trainable_token_indices": [267]}, "267"),
        ("llama", {**LORA, "trainable_token_indices": [3, 3]}, "distinct ids"),
        ("llama", {**EMBEDDINGS, **TOKENS}, "only one of"),
        ("llama", {**LORA, "layer_replication": [[0, 1]]}, "layer_replication"),
        ("llama", {**LOKR, "rank_dropout": 0.1}, "rank_dropout"),
        ("llama", {**LOKR, "target_modules": ["lm_head"]}, "lm_head"),
        ("llama", {**VERA, "init_weights": False}, "before any training"),
        ("llama", {**PREFIX, "prefix_projection": True}, "prefix_projection"),
        ("llama", {**PREFIX, "token_dim": 60}, "must be 20"),
        ("llama", {**PREFIX, "modules_to_save": ["norm"]}, "modules_to_save"),
        ("minimax", PREFIX, "standard softmax attention"),
        ("qwen3_moe", {**DORA, **ALL}, "plain LoRA"),
        ("qwen3_moe", {**LORA, "modules_to_save": ["mlp"]}, "experts"),
        ("deepseek_v3", {**DORA, "target_modules": ["kv_b_proj"]}, "plain LoRA"),
    ],
)
def test_unsupported_settings_are_rejected(tiny_model, name, settings, named):
    model = oracle.load(tiny_model(name))
    with pytest.raises(InputError, match=named):
        model.add_adapter(json.dumps(settings), 0)
    assert not model.has_adapter


@pytest.mark.parametrize(
    "args",
    [
        ["--adapter_config", json.dumps(LOKR)],
        ["--use_peft", "--use_dora", "--loraplus_lr_ratio", 4],
        ["--use_peft", "--lora_init", "pissa", "--lora_r", 2],
        ["--use_peft", "--lora_trainable_token_indices", 3, 4],
    ],
    ids=lambda args: args[1][:20],
)
def test_the_cli_trains_the_adapter(burnish, tiny_model, tmp_path, args):
    (tmp_path / "rows.jsonl").write_text('{"text": "one and one make two"}\n')
    data, out = ["--dataset_name", tmp_path / "rows.jsonl"], tmp_path / "out"
    model = ["--model_name_or_path", tiny_model()]
    _, err = burnish("sft", *model, *data, "--output_dir", out, "--learning_rate", 0.01, *args)
    assert "no effect" not in err
    before, after = (
        burnish("eval", "--model_name_or_path", folder, *data, "--json")[0]["loss"]
        for folder in (tiny_model(), out)
    )
    assert after < before


def test_a_flag_that_adapter_config_overrides_gives_a_note():
    options = SFTCommand(adapter_config={"r": 4, "lora_alpha": 8}, lora_r=32, lora_alpha=8)
    (notice,) = options.notices()
    assert "lora_r" in notice and "lora_alpha" not in notice and "adapter_config sets it" in notice


def test_the_reference_ops_accumulate_an_adapted_heads_gradient_in_bf16(tiny_model, tmp_path):
    with oracle.kernels("plain"):
        assert bf16_errors(tiny_model(), tmp_path, adapters.EMBEDDINGS, 0)[0] < 2**-8 * 192**0.5
