"""Burnish loads what PEFT saves, and PEFT loads what Burnish saves on the checkpoint's class."""

import functools
import random
import shutil
import warnings

import adapters
import layouts
import multimodal_checkpoints
import oracle
import peft
import pytest
import tiny
import torch
import vision_models
from adapters import ALL, DORA, IDS, LOKR, LORA, PATTERNS, PISSA, SOME, TIE, VERA
from multimodal_checkpoints import logits_of
from safetensors.torch import load_file, save_file

import burnish
from burnish._native import engine
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.adapter_check import check_same_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ROW = IDS[3]
GROWN = tiny.VOCAB_SIZE + 5
FILE = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(
        lambda name: multimodal_checkpoints.save(name, tmp_path_factory.mktemp(name))
    )


def make(model, folder, settings, **saving):
    torch.manual_seed(0)
    made = adapters.perturb(peft.get_peft_model(model, adapters.config_of(settings)))
    made.save_pretrained(folder, **saving)
    return made


def in_peft(model, folder):
    """PEFT only warns of a tensor that it expects and does not find."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*(missing adapter keys|Unexpected keyword)")
        return peft.PeftModel.from_pretrained(model, folder).eval()


def check_round_trip(base, folder, load_base, row=ROW):
    """After loading, saving again or merging, the logits are those that PEFT gives."""
    expected = logits_of(peft.PeftModel.from_pretrained(load_base(), folder), row)
    model = engine.Model(str(base), adapter=folder)
    adapters.assert_same_logits(model.logits([row]), expected)
    model.save(str(folder / "again"))
    adapters.assert_same_logits(logits_of(in_peft(load_base(), folder / "again"), row), expected)
    burnish.export(folder, folder.with_name("merged"), check_tokens=0)
    adapters.assert_same_logits(oracle.load(folder.with_name("merged")).logits([row]), expected)


SAVED = {
    **{start: {"init_lora_weights": start} for start in ("eva", "nora", "mica", "Gaussian", False)},
    "orthogonal": {"init_lora_weights": "orthogonal", "r": 4},
    "olora": {"init_lora_weights": "olora", **SOME, **PATTERNS},
    "velora": {"velora_config": {"num_groups": 2}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
    "qalora": {"use_qalora": True},
    "no task": {"task_type": None},
    "other families' names": {
        "target_modules": ["q_proj", "query_key_value"],
        "modules_to_save": ["score"],
    },
    "lookbehind": {"target_modules": r"(?i)(?P<stem>.*)(?<!K)_PROJ"},
    "excluded by lookbehind": {**SOME, "exclude_modules": r".*(?<=v)_proj"},
    "a part of a fused matrix": {"modules_to_save": ["k_proj", "up_proj"]},
    "biases of saved modules": {"modules_to_save": ["o_proj"], "bias": "all"},
    "weights as parameters": {
        "target_parameters": ["up_proj.weight"],
        "alpha_pattern": {"up_proj.weight": 11},
    },
    "lokr dropout": {**LOKR, "rank_dropout": 0.2, "module_dropout": 0.1},
}


@pytest.mark.parametrize("case", SAVED)
def test_a_saved_config_is_read_as_peft_reads_it(tiny_model, tmp_path, case):
    base, settings = tiny_model("llama-biases"), SAVED[case]
    load_base = functools.partial(oracle.reference, base)
    make(load_base(), tmp_path / "a", settings if "peft_type" in settings else LORA | settings)
    check_round_trip(base, tmp_path / "a", load_base)


@pytest.mark.parametrize("case", ["eva", "qalora", "other families' names", "lookbehind"])
def test_an_adapter_trains_further_under_its_own_config(tiny_model, tmp_path, case):
    make(oracle.reference(tiny_model()), tmp_path / "a", LORA | SAVED[case])
    given = {"peft_config": peft.PeftConfig.from_pretrained(tmp_path / "a")}
    assert layouts.make(
        "SFT", tmp_path / "a", tmp_path / "out", trainer=given
    ).model.native.has_adapter


def test_an_adapter_with_new_tokens_trains_further_under_another_spelling(tiny_model, tmp_path):
    extra = {"new_tokens": [f"<{n}>" for n in range(40)], "max_steps": 1}
    layouts.make("SFT", tiny_model(), tmp_path / "a", SOME, **extra).train()
    oracle.edit_json(tmp_path / "a/adapter_config.json", lora_dtype="fp32")
    same = {"target_modules": r".*\.(q|v|up|down)_proj"}
    assert (
        layouts.make("SFT", tmp_path / "a", tmp_path / "b", same, **extra).train().global_step == 1
    )
    with pytest.raises(InputError, match="other modules"):
        layouts.make("SFT", tmp_path / "a", tmp_path / "c", ALL)
    with pytest.raises(InputError, match="layer_replication"):
        layouts.make("SFT", tmp_path / "a", tmp_path / "c", SOME | {"layer_replication": [[0, 2]]})


def test_frozen_parts_count_when_an_adapters_targets_are_compared(tmp_path):
    base = vision_models.save("gemma3", tmp_path / "base")
    layouts.make("SFT", base, tmp_path / "a", {}, freeze_vision_tower=True).save_model()
    source = ModelSource.find(tmp_path / "a")
    config = burnish.LoraConfig(r=3, lora_dropout=0.1, **ALL)
    check_same_adapter(source, config, (True, False, False))
    with pytest.raises(InputError, match=r"differ in .*vision_tower"):
        check_same_adapter(source, config, (False, False, False))


def embedding_cases():
    """Each way to train the embedding and the LM head, with or without a larger vocabulary."""
    variants = [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3, ROW[1]]},
        {"trainable_token_indices": {"model.embed_tokens": [ROW[1]], "lm_head": [5]}},
        {},
    ]
    rng = random.Random(0)
    for variant in variants:
        for name, tie in (("llama", {}), ("qwen3", {}), ("qwen3", TIE)):
            # PEFT cannot tie an embedding and an LM head that use different methods.
            if not tie or (len(variant) < 2 and "model." not in str(variant)):
                yield name, variant | tie, rng.random() < 0.75


@pytest.mark.parametrize(("name", "settings", "grows"), list(embedding_cases()), ids=str)
def test_saved_embeddings_load(tiny_model, tmp_path, name, settings, grows):
    def load_base():
        model = oracle.reference(tiny_model(name))
        if grows:
            model.resize_token_embeddings(GROWN, mean_resizing=False)
        return model

    make(load_base(), tmp_path / "a", LORA | settings, save_embedding_layers=True)
    check_round_trip(tiny_model(name), tmp_path / "a", load_base, [*ROW, *[GROWN - 1] * grows])


@pytest.mark.parametrize("more", [{}, {"grad_accum_dtype": "bf16"}, {"optim": "muon"}], ids=str)
def test_the_rest_of_a_fused_matrix_stays_frozen(tiny_model, tmp_path, more):
    settings = {**LORA, "modules_to_save": ["k_proj", "up_proj"]}
    theirs = adapters.from_peft(tiny_model(), tmp_path / "a", settings)
    model = engine.Model(str(tiny_model()), adapter=tmp_path / "a")
    adapters.assert_matches(model, theirs)
    options = {"max_steps": 2, "learning_rate": 0.05, "weight_decay": 0.5, **more}
    oracle.train(model, oracle.dataset(adapters.ROWS), tmp_path / "b", **options)
    theirs = in_peft(oracle.reference(tiny_model()), tmp_path / "b")
    adapters.assert_same_logits(model.logits([ROW]), logits_of(theirs, ROW))


@pytest.mark.parametrize("mesh", ["d2 z3", "t2"])
def test_the_rest_of_a_fused_matrix_stays_frozen_on_several_ranks(
    ranks, alone, tiny_model, tmp_path, mesh
):
    size, layout = layouts.layout(mesh)
    given = {
        "trainer": {"peft_config": {**LORA, "modules_to_save": ["k_proj"]}},
        **layouts.STABLE_ADAM,
    }
    ours = ranks(size)(layouts.train, "SFT", str(tiny_model()), tmp_path, **given | layout)[0]
    layouts.assert_same(ours, alone("SFT", str(tiny_model()), **given))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("mixtral", ["q_proj", "gate", "w1", "w2", "w3"]),
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_per_expert_lora_weights_load(tiny_model, tmp_path, name, targets):
    """As PEFT wrote them on transformers 4, where each expert was a module."""
    torch.manual_seed(0)
    weights, factors = multimodal_checkpoints.load_tensors(tiny_model(name)), {}
    for key, weight in weights.items():
        if (module := key.removesuffix(".weight")).rpartition(".")[2] in targets:
            a, b = torch.randn(3, weight.shape[1]) / 9, torch.randn(len(weight), 3) / 9
            factors[f"base_model.model.{module}.lora_A.weight"] = a
            factors[f"base_model.model.{module}.lora_B.weight"] = b
            weight += 5 / 3 * b @ a
    merged = shutil.copytree(tiny_model(name), tmp_path / "merged")
    multimodal_checkpoints.edit_weights(merged, weights)
    adapters.config_of({**LORA, "target_modules": targets}).save_pretrained(tmp_path / "a")
    save_file(factors, tmp_path / "a" / FILE)
    model = engine.Model(str(tiny_model(name)), adapter=tmp_path / "a")
    adapters.assert_same_logits(model.logits([ROW]), logits_of(oracle.reference(merged), ROW))
    oracle.edit_json(tmp_path / "a/adapter_config.json", use_rslora=True)
    with pytest.raises(InputError, match="use_rslora"):
        engine.Model(str(tiny_model(name)), adapter=tmp_path / "a")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "lora_ga"}, "path_initial_model_for_weight_conversion"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
    ],
    ids=str,
)
def test_unsupported_variants_are_rejected_with_a_workaround(tiny_model, tmp_path, fields, named):
    adapters.trained(tiny_model(), tmp_path, LORA)
    oracle.edit_json(tmp_path / "adapter_config.json", **fields)
    with pytest.raises(InputError, match=f"{named}.*merge_and_unload"):
        engine.Model(str(tiny_model()), adapter=tmp_path)


def test_other_tools_fields_pass_and_a_training_variant_stops_training(tiny_model, tmp_path):
    folder = tmp_path / "a"
    expected = adapters.trained(tiny_model(), folder, LORA).logits([ROW])
    fields = {"lorap_lr_ratio": 16.0, "lora_dtype": "fp32", "later": None, "merge_weights": True}
    oracle.edit_json(folder / "adapter_config.json", **fields, init_lora_weights="mica")
    assert engine.Model(str(tiny_model()), adapter=folder).logits([ROW]).equal(expected)
    with pytest.raises(InputError, match="from mica to true"):
        layouts.make("SFT", folder, tmp_path / "out")


MULTIMODAL_CASES = [
    ("qwen3_5", {**LORA, **ALL, "rank_pattern": {r"model\.layers\.1\.mlp\.up_proj": 2}}),
    ("qwen3_5", {**DORA, "target_modules": r"model\.language_model\..*\.down_proj"}),
    ("qwen3_5", {**LORA, "modules_to_save": ["norm", "embed_tokens"], **TIE}),
    ("qwen3_5", {**PISSA, "trainable_token_indices": {"model.embed_tokens": ROW[:2]}}),
    ("qwen3_5_moe", {**LORA, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ("llama4", {**LORA, "target_modules": ["q_proj", "lm_head"], "modules_to_save": ["norm"]}),
    ("llama4", {**LOKR, "rank_pattern": {"model.layers.0.self_attn.q_proj": 1}}),
    ("llama4", {**VERA, **SOME}),
]


@pytest.mark.parametrize(("name", "settings"), MULTIMODAL_CASES, ids=str)
def test_a_new_adapter_fits_the_checkpoints_own_class(base_of, tmp_path, name, settings):
    logits = adapters.trained(base_of(name), tmp_path, settings).logits([ROW])
    theirs = in_peft(multimodal_checkpoints.reference(base_of(name)), tmp_path)
    adapters.assert_same_logits(logits, logits_of(theirs, ROW))
    again = engine.Model(str(base_of(name)), adapter=tmp_path)
    adapters.assert_same_logits(again.logits([ROW]), logits)


def test_peft_fails_loudly_on_the_text_only_class(base_of, tmp_path):
    adapters.trained(base_of("qwen3_5"), tmp_path, LORA)
    with pytest.raises(ValueError, match="Target modules"):
        in_peft(multimodal_checkpoints.language_model(base_of("qwen3_5")), tmp_path)


@pytest.mark.parametrize("name", multimodal_checkpoints.TOWERS)
def test_an_adapter_of_the_language_models_class_loads(base_of, tmp_path, name):
    model = multimodal_checkpoints.language_model(base_of(name))
    settings = {**LORA, "target_modules": r"model\.layers\.1\..*q_proj"}
    expected = logits_of(make(model, tmp_path / "a", settings), ROW)
    ours = engine.Model(str(base_of(name)), adapter=tmp_path / "a")
    adapters.assert_same_logits(ours.logits([ROW]), expected)
    ours.save(str(tmp_path / "b"))
    theirs = in_peft(multimodal_checkpoints.reference(base_of(name)), tmp_path / "b")
    adapters.assert_same_logits(logits_of(theirs, ROW), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", {**ALL, "modules_to_save": ["merger"], "alpha_pattern": {"qkv": 2}}),
        ("qwen3_5", {"target_modules": ["proj", "q_proj"], "bias": "all"}),
        ("llama4", {"target_modules": ["q_proj", "fc1"], "use_rslora": True}),
    ],
    ids=str,
)
def test_a_vision_tower_adapter_is_preserved_and_merged(base_of, tmp_path, name, settings):
    load_base = functools.partial(multimodal_checkpoints.reference, base_of(name))
    theirs = make(load_base(), tmp_path / "a", LORA | settings)
    check_round_trip(base_of(name), tmp_path / "a", load_base)
    oracle.assert_same_bits(*(load_file(tmp_path / f / FILE) for f in ("a/again", "a")))
    merged_weights = multimodal_checkpoints.reference(tmp_path / "merged").state_dict()
    oracle.assert_close(merged_weights, theirs.merge_and_unload().state_dict(), 1e-6)


def test_a_tower_adapter_that_cannot_be_merged_stops_the_export(base_of, tmp_path):
    make(multimodal_checkpoints.reference(base_of("qwen3_5")), tmp_path / "a", DORA | ALL)
    assert engine.Model(str(base_of("qwen3_5")), adapter=tmp_path / "a").has_adapter
    with pytest.raises(InputError, match=r"model\.visual.*merge_and_unload"):
        burnish.export(tmp_path / "a", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "legacy"), [("qwen2_5_vl", "model."), ("gemma3", "language_model.model.")]
)
def test_a_vision_models_legacy_module_names_load(tmp_path, name, legacy):
    base = vision_models.save(name, tmp_path / "base")
    settings = {**LORA, "target_modules": r"model\.language_model\..*[qv]_proj"}
    expected = logits_of(
        make(multimodal_checkpoints.reference(base), tmp_path / "a", settings), ROW
    )
    tensors = load_file(tmp_path / "a" / FILE)
    renamed = {k.replace("model.language_model.", legacy): v.clone() for k, v in tensors.items()}
    save_file(renamed, tmp_path / "a" / FILE)
    oracle.edit_json(
        tmp_path / "a/adapter_config.json", target_modules=f"{legacy}layers.*[qv]_proj"
    )
    model = engine.Model(str(base), adapter=tmp_path / "a")
    adapters.assert_same_logits(model.logits([ROW]), expected)
