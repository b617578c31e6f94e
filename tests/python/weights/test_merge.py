"""Merges match mergekit's, and incompatible models are rejected."""

import json
import random
import shutil
from pathlib import Path

import adapters
import oracle
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file, save_file

import burnish
from burnish.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {"num_hidden_layers": 4}
WIDE = {"hidden_size": 384, "intermediate_size": 1000, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj.weight"


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewritten(base, folder, change):
    shutil.copytree(base, folder)
    changed = {name: change(name, tensor) for name, tensor in weights(base).items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def finetunes(tiny_model, tmp_path_factory):
    """A base model and three fine-tunes of it, whose deltas are correlated."""
    found = {}

    def of(name="llama", **sizes):
        if (key := json.dumps([name, sizes])) not in found:
            base, folder = tiny_model(name, **sizes), tmp_path_factory.mktemp("kin")
            torch.manual_seed(0)
            shared = {name: torch.randn(tensor.shape) for name, tensor in weights(base).items()}

            def tune(name, tensor):
                if not tensor.is_floating_point():
                    return tensor
                return tensor + 0.02 * (shared[name] + torch.randn_like(tensor))

            found[key] = [str(base), *(rewritten(base, folder / n, tune) for n in "abc")]
        return found[key]

    return of


def mergekit(recipe, folder):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    # The seed 0 would repeat the random numbers that the models were made from.
    options = MergeOptions(random_seed=77, quiet=True, write_model_card=False)
    run_merge(MergeConfiguration.model_validate(recipe), str(folder), options)
    return weights(folder)


def merged(recipe, folder, **options):
    burnish.merge(recipe, folder, **options)
    return weights(folder)


def recipe_of(method, models, own=({"weight": 0.6}, {"weight": 0.3}, {"weight": 0.5}), **shared):
    base, *tuned = models
    listed = [{"model": name, "parameters": p} for name, p in zip(tuned, own, strict=False)]
    based = {} if method == "linear" else {"base_model": base}
    return {"merge_method": method, "models": listed, **based, "parameters": shared}


RULES = [
    {"filter": "self_attn", "value": [0, 0.5, 0.3, 1]},
    {"filter": "layers.2.mlp", "value": 0.9},
    {"value": [0.2, 0.7]},
]
EXACT = {
    "linear": ("linear", {}),
    "linear-raw": ("linear", {"normalize": False}),
    "linear-rules": ("linear", {"own": [{"weight": RULES}, {"weight": [1, 0.1]}]}),
    "slerp": ("slerp", {"own": [{}], "t": 0.3}),
    "slerp-rules": ("slerp", {"own": [{}], "t": RULES}),
    "task_arithmetic": ("task_arithmetic", {}),
    "task_arithmetic-scaled": ("task_arithmetic", {"normalize": True, "lambda": 0.7}),
    "ties": ("ties", {"density": 0.4}),
    "ties-rescaled": ("ties", {"density": [0.2, 0.9], "rescale": True, "normalize": False}),
    "ties-each": ("ties", {"own": [{"weight": 1, "density": 0.1}, {"weight": -0.4}], "lambda": 2}),
    "model_stock": ("model_stock", {"own": [{}, {}, {}]}),
    "model_stock-rows": ("model_stock", {"own": [{}, {}], "filter_wise": True}),
    **{f"{m}-dense": (m, {"density": 1}) for m in ("dare_linear", "dare_ties")},
    **{f"{m}-dense": (m, {"density": 1}) for m in ("della_linear", "della")},
}


@pytest.mark.parametrize("case", EXACT)
def test_a_deterministic_merge_is_mergekits(finetunes, tmp_path, case):
    method, settings = EXACT[case]
    recipe = recipe_of(method, finetunes(**LAYERS), **settings)
    oracle.assert_close(merged(recipe, tmp_path / "a"), mergekit(recipe, tmp_path / "b"), 2e-6)
    oracle.reference(tmp_path / "a")


@pytest.mark.parametrize("case", ["linear", "slerp", "ties", "model_stock-rows"])
def test_tensors_of_many_blocks_merge_as_mergekits(finetunes, tmp_path, case):
    method, settings = EXACT[case]
    recipe = recipe_of(method, finetunes(**WIDE), **settings)
    ours = merged(recipe, tmp_path / "a", max_shard_size="2MB")
    assert (tmp_path / "a/model.safetensors.index.json").exists()
    oracle.assert_close(ours, mergekit(recipe, tmp_path / "b"), 2e-6)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma2", "gpt2"])
def test_other_families_merge_as_mergekits(finetunes, tmp_path, name):
    recipe = recipe_of("linear", finetunes(name), [{"weight": [1, 0.2]}, {"weight": 0.5}])
    merged(recipe, tmp_path / "a"), mergekit(recipe, tmp_path / "b")
    ours, theirs = (oracle.reference(tmp_path / side).state_dict() for side in "ab")
    oracle.assert_close(ours, theirs, 2e-6)


@pytest.mark.parametrize("name", tiny.ZOO)
def test_every_family_merges(finetunes, tmp_path, name):
    models = finetunes(name)
    merged(recipe_of("linear", models, [{"weight": 3}, {"weight": 1}]), tmp_path)
    a, b, ours = (dict(oracle.reference(f).named_parameters()) for f in (*models[1:3], tmp_path))
    oracle.assert_close(ours, {key: (3 * a[key] + b[key]) / 4 for key in a}, 2e-6)


def source(model, first, end, **parameters):
    return {"model": model, "layer_range": [first, end], "parameters": parameters}


def test_slices_stack_and_mix_as_mergekits(finetunes, tmp_path):
    base, a, b, _ = finetunes(**LAYERS)
    halved = [{"filter": "down_proj", "value": 0.5}, {"value": 1}]
    stacked = [{"sources": [source(a, 0, 3)]}, {"sources": [source(b, 1, 4, scale=halved)]}]
    mixed = [
        {"sources": [source(base, 0, 2), source(a, 2, 4)], "parameters": {"t": [0.1, 0.6]}},
        {"sources": [source(base, 1, 4), source(b, 0, 3)]},
    ]
    recipes = {
        6: {"merge_method": "passthrough", "slices": stacked},
        5: {"merge_method": "slerp", "base_model": base, "slices": mixed, "parameters": {"t": 0.8}},
    }
    for layers, recipe in recipes.items():
        ours, theirs = tmp_path / f"ours{layers}", tmp_path / f"theirs{layers}"
        oracle.assert_close(merged(recipe, ours), mergekit(recipe, theirs), 2e-6)
        assert oracle.reference(ours).config.num_hidden_layers == layers


def test_a_layers_kind_of_attention_moves_with_it(finetunes, tmp_path):
    model = finetunes("qwen2-window")[1]
    slices = [{"sources": [source(model, *span)]} for span in ((0, 2), (0, 3))]
    merged({"merge_method": "passthrough", "slices": slices}, tmp_path)
    kinds = oracle.reference(model).config.layer_types
    assert oracle.reference(tmp_path).config.layer_types == kinds[:2] + kinds


def statistics(change, own):
    """The fraction kept in each quartile of delta magnitude, then two ratios of what remains."""
    quarter = own.abs().argsort(1).argsort(1) * 4 // own.shape[1]
    kept = [(change[quarter == n] != 0).float().mean().item() for n in range(4)]
    return [
        *kept,
        *(float(x / own.square().sum()) for x in ((change * own).sum(), change.norm() ** 2)),
    ]


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della_linear", "della"])
@pytest.mark.parametrize(
    ("models", "settings"), [(1, {}), (3, {}), (2, {"rescale": False})], ids=str
)
def test_a_random_merge_has_mergekits_statistics(finetunes, tmp_path, method, models, settings):
    base, tuned, *_ = all_models = finetunes(**WIDE)
    settings = settings | {"density": 0.4} | ({"epsilon": 0.3} if "della" in method else {})
    recipe = recipe_of(method, all_models[: 1 + models], **settings)
    start, own = (load_file(f"{folder}/model.safetensors")[UP] for folder in (base, tuned))
    ours, theirs = (
        statistics(merge(recipe, tmp_path / merge.__name__)[UP] - start, own - start)
        for merge in (merged, mergekit)
    )
    # A quartile has 96,000 samples, so the std of the difference of two fractions is 0.0023.
    assert ours[:4] == pytest.approx(theirs[:4], abs=0.01)
    assert ours[4:] == pytest.approx(theirs[4:], rel=0.02)


@pytest.mark.parametrize("method", ["dare_linear", "della", "ties", "slerp"])
def test_only_the_seed_changes_the_bits(finetunes, tmp_path, method):
    settings = {"own": [{}], "t": 0.5} if method == "slerp" else {"density": 0.5}
    recipe, threads = recipe_of(method, finetunes(**WIDE), **settings), torch.get_num_threads()
    first = merged(recipe, tmp_path / "a", seed=1)
    torch.set_num_threads(threads + 2)
    try:
        oracle.assert_same_bits(merged(recipe, tmp_path / "b", seed=1), first)
    finally:
        torch.set_num_threads(threads)
    is_same = torch.equal(merged(recipe, tmp_path / "c", seed=2)[UP], first[UP])
    assert is_same == (method in ("ties", "slerp"))


def test_random_masks_are_independent_between_models_tensors_and_rows(finetunes, tmp_path):
    base, tuned, *_ = finetunes(**WIDE)
    start = load_file(f"{base}/model.safetensors")
    copy = shutil.copytree(tuned, tmp_path / "copy")
    recipe = recipe_of("dare_linear", [base, tuned, str(copy)], density=0.5)
    result = merged(recipe, tmp_path / "out")
    up, gate = (result[name] == start[name] for name in (UP, UP.replace("up", "gate")))
    masks = [up, up & gate, up[1:] & up[:-1], up[:, 1:] & up[:, :-1]]
    expected = [1 / 4, 1 / 16, 1 / 16, 1 / 16]
    assert [mask.float().mean().item() for mask in masks] == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("seed", range(4))
def test_ties_keeps_exactly_the_largest_changes_among_equal_ones(
    finetunes, tiny_model, tmp_path, seed
):
    torch.manual_seed(seed)
    shapes, density = tiny_model("llama", **WIDE), random.Random(seed).random()
    base = rewritten(shapes, tmp_path / "base", lambda _, t: torch.zeros_like(t))
    tuned = rewritten(shapes, tmp_path / "a", lambda _, t: torch.randint(1, 5, t.shape) * t.sign())
    result = merged(recipe_of("ties", [base, tuned], density=density), tmp_path / "out")
    for name, change in weights(tmp_path / "a").items():
        kept = result[name] != 0
        assert kept.sum() == int(density * change.numel())
        assert change[kept].abs().min() >= change[~kept].abs().max()


def test_bf16_models_are_merged_in_fp32_and_rounded_once(finetunes, tmp_path):
    models = [
        rewritten(Path(model), tmp_path / str(n), lambda _, tensor: tensor.bfloat16())
        for n, model in enumerate(finetunes(**LAYERS))
    ]
    recipe = recipe_of("task_arithmetic", models)
    exact = mergekit(recipe | {"dtype": "float32"}, tmp_path / "exact")
    ours = merged(recipe, tmp_path / "ours")
    assert {tensor.dtype for tensor in ours.values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "ours/config.json").read_text())["dtype"] == "bfloat16"
    for name, tensor in exact.items():
        assert ((ours[name] - tensor).abs() <= tensor.abs() * 2**-8 + 1e-7).all()


def test_an_adapter_is_merged_into_its_base_first(finetunes, tmp_path):
    base, tuned, *_ = finetunes()
    with_adapter = adapters.from_peft(base, tmp_path / "lora", adapters.DORA).merge_and_unload()
    recipe = recipe_of("linear", [base, f"{base}+{tmp_path / 'lora'}", tuned], [{}, {}], weight=1)
    other = load_file(f"{tuned}/model.safetensors")
    expected = {
        name: (tensor + other[name]) / 2 for name, tensor in with_adapter.state_dict().items()
    }
    oracle.assert_close(merged(recipe, tmp_path / "out"), expected, 2e-6)


def test_a_tied_model_merges_with_an_untied_one(tiny_model, tmp_path):
    models = [str(tiny_model("qwen3", tie_word_embeddings=tied)) for tied in (True, False)]
    merged(recipe_of("linear", [None, *models], [{}, {}], weight=1), tmp_path)
    a, b, ours = (oracle.reference(folder).lm_head.weight for folder in (*models, tmp_path))
    assert oracle.distance(ours, (a + b) / 2) < 1e-6


def test_the_command_writes_a_model_that_is_ready_to_serve(burnish, finetunes, tmp_path):
    rules = [{"filter": "attn```x", "value": 0.1}, {"value": "3e-1"}]
    recipe = recipe_of("slerp", finetunes(), [{}], t=rules) | {"dtype": "float16"}
    (tmp_path / "merge.yml").write_text(yaml.safe_dump(recipe))
    _, err = burnish("merge", "--cuda", tmp_path / "merge.yml", tmp_path / "out", "--lazy-unpickle")
    assert "no effect from t with the filter 'attn```x'" in err
    assert weights(tmp_path / "out")[UP].dtype == torch.float16
    assert (tmp_path / "out/chat_template.jinja").read_text() == tiny.CHATML
    assert oracle.reference(tmp_path / "out").generation_config.eos_token_id == tiny.EOS
    card = (tmp_path / "out/README.md").read_text()
    assert yaml.safe_load(card.split("````yaml")[1].split("````")[0]) == recipe


def assert_rejected(recipe, folder, match, **options):
    before = sorted(folder.parent.rglob("*"))
    with pytest.raises(InputError, match=match):
        burnish.merge(recipe, folder, **options)
    assert sorted(folder.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"vocab_size": 300}, "vocabulary of 267 tokens"),
        ("llama", {"intermediate_size": 80}, r"shape \[80, 60\]"),
        ("llama", {"num_hidden_layers": 3}, "gives 3 layers"),
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 1}, "size of heads"),
        ("llama", {"mlp_bias": True}, "bias"),
        ("qwen2", {}, "one family"),
    ],
)
def test_mismatched_models_are_rejected_up_front(
    finetunes, tiny_model, tmp_path, name, changes, named
):
    models = [*finetunes()[:2], str(tiny_model(name, **changes))]
    assert_rejected(recipe_of("linear", models), tmp_path / "out", named)


def test_a_hybrids_heads_must_match_beyond_its_first_layer(tiny_model, tmp_path):
    other = tiny_model("qwen3_next", num_attention_heads=3, num_key_value_heads=1, head_dim=40)
    models = [None, str(tiny_model("qwen3_next")), str(other)]  # with no base
    assert_rejected(recipe_of("linear", models), tmp_path / "out", "size of heads")


def test_vocabularies_of_one_size_must_agree(finetunes, tmp_path):
    base, a, b, _ = finetunes()
    other = shutil.copytree(b, tmp_path / "other")
    tokens = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokens["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokens))
    assert_rejected(recipe_of("ties", [base, a, str(other)]), tmp_path / "out", "token 64 is 'a'")


def test_the_tokenizer_with_added_tokens_can_be_chosen(finetunes, tmp_path, capsys):
    base, a, b, _ = finetunes()
    other, tokenizer = shutil.copytree(b, tmp_path / "other"), tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(other)
    recipe = recipe_of("ties", [base, a, str(other)])
    for name, more in (("base", {"tokenizer_source": "base"}), ("union", {})):
        burnish.merge(recipe | more, tmp_path / name)
        assert ("<tool>" in (tmp_path / name / "tokenizer.json").read_text()) != bool(more)
        assert ("lacks 1 added tokens" in capsys.readouterr().err) == bool(more)


@pytest.mark.parametrize(
    ("method", "settings", "changes", "named"),
    [
        ("nuslerp", {}, {}, "merge_method"),
        ("ties", {}, {"base_model": None}, "base_model"),
        ("ties", {"density": 1.5}, {}, "density is 1.5"),
        ("ties", {"densty": 0.5}, {}, "densty"),
        ("ties", {"density": "half"}, {}, "must be a number"),
        ("della", {"density": 0.9}, {}, "Lower epsilon"),
        ("slerp", {"t": 0.5}, {}, "one other model"),
        ("slerp", {"own": [{}], "t": [{"filter": "mlp", "value": 1}]}, {}, "value of t"),
        ("linear", {"own": [{"weight": 1}, {"weight": -1}]}, {}, "add up to zero"),
        ("linear", {"own": [{}, {}]}, {}, "value of weight"),
        ("linear", {}, {"slices": []}, "either `models` or `slices`"),
        ("linear", {}, {"dtyp": "float16"}, "dtyp"),
        ("linear", {}, {"tokenizer": {"tokens": {"<a>": {}}}}, "tokenizer.tokens"),
        ("linear", {}, {"chat_template": "llama3"}, "chat_template"),
        ("linear", {}, {"chat_template": "{% if"}, "not valid Jinja"),
    ],
)
def test_a_wrong_recipe_is_rejected(finetunes, tmp_path, method, settings, changes, named):
    assert_rejected(recipe_of(method, finetunes(), **settings) | changes, tmp_path / "out", named)


@pytest.mark.parametrize("method", ["linear", "ties", "della"])
@pytest.mark.parametrize(("value", "named"), [(torch.nan, "not finite"), (1e9, "too large")])
def test_a_failed_merge_leaves_the_earlier_result(
    finetunes, tiny_model, tmp_path, method, value, named
):
    base, a, *_ = finetunes()
    bad = rewritten(tiny_model(), tmp_path / "bad", lambda n, t: t.fill_(value) if n == UP else t)
    earlier = merged(recipe_of("linear", finetunes()), tmp_path / "out")
    recipe = recipe_of(method, [base, a, bad], density=0.5) | {"dtype": "float16"}
    assert_rejected(recipe, tmp_path / "out", f"{UP} .*{named}", overwrite_output_dir=True)
    oracle.assert_same_bits(weights(tmp_path / "out"), earlier)


def test_a_merge_is_never_written_over_an_input(finetunes, tmp_path):
    base, a, *_ = finetunes()
    own = shutil.copytree(a, tmp_path / "own")
    (tmp_path / "link").symlink_to(own)
    recipe = recipe_of("task_arithmetic", [base, str(own)])
    for folder in (own, tmp_path / "link", tmp_path):
        assert_rejected(recipe, folder, "is an input", overwrite_output_dir=True)
    assert_rejected(recipe_of("task_arithmetic", [base, a]), own, "not empty")


def test_a_missing_dash_drops_no_model(finetunes, tmp_path):
    _, a, b, _ = finetunes()
    (tmp_path / "m.yml").write_text(f"merge_method: linear\nmodels:\n- model: {a}\n  model: {b}\n")
    assert_rejected(tmp_path / "m.yml", tmp_path / "out", "line 4: model is given twice.*dash")


def test_the_base_is_known_by_any_spelling(finetunes, tmp_path):
    base, a, *_ = finetunes()
    for name, listed in (("same", base), ("other", f"{base}/./")):
        recipe = recipe_of("task_arithmetic", [base, listed, a], normalize=True)
        burnish.merge(recipe, tmp_path / name)
    oracle.assert_same_bits(weights(tmp_path / "other"), weights(tmp_path / "same"))


def test_a_qlora_task_vector_excludes_quantization_error(tiny_model, tmp_path):
    base = tiny_model()
    adapters.trained(base, tmp_path / "adapter", adapters.LORA, quantization='{"code": "nf4"}')
    burnish.merge(recipe_of("ties", [str(base), str(tmp_path / "adapter")]), tmp_path / "out")
    merged, before = weights(tmp_path / "out"), weights(base)
    changed = {name.split(".")[-2] for name in before if not before[name].equal(merged[name])}
    assert changed == {"q_proj", "v_proj"}


@pytest.mark.parametrize("by_name", [False, True])
def test_a_template_brings_its_stop_token(finetunes, tmp_path, by_name):
    base, chat = (shutil.copytree(m, tmp_path / n) for m, n in zip(finetunes(), "ab", strict=False))
    (base / "chat_template.jinja").unlink()
    (base / "generation_config.json").write_text('{"eos_token_id": 256}')
    if by_name:
        (chat / "chat_template.jinja").unlink()
        config = json.loads((chat / "tokenizer_config.json").read_text())
        config["chat_template"] = [{"name": "default", "template": tiny.CHATML}]
        (chat / "tokenizer_config.json").write_text(json.dumps(config))
    recipe = recipe_of("ties", [str(base), str(chat)]) | {"chat_template": "auto"}
    burnish.merge(recipe, tmp_path / "out")
    model = oracle.reference(tmp_path / "out")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [256, tiny.EOS]
    assert (tmp_path / "out/chat_template.jinja").read_text() == tiny.CHATML
