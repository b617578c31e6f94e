"""The rows of DPO, KTO, GRPO and GKD give the token ids that TRL's trainers give."""

import random
import shutil
from types import SimpleNamespace

import pytest
import tiny
from datasets import Dataset
from test_data_encoding import TOOLS, reply, tokenizer_for, user
from tokenizers.processors import TemplateProcessing

import burnish
from burnish.data import EncodeOptions, read_rows
from burnish.data.tokenize import prompts
from burnish.errors import InputError

OPTIONS = EncodeOptions()
WORDS = ["Colour:", " red", " sky", " at", " night", " ", "red", "\n", "é"]


@pytest.fixture(scope="module", params=["qwen3", "llama3"])
def tokenizer(request):
    """Its tokens merge across a prompt's end. The second one opens each text with BOS."""
    made = tokenizer_for(request.param)
    if request.param == "llama3":
        start = TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", made.bos_token_id)])
        made.backend_tokenizer.post_processor = start
    return made


def random_pairs(row_format, count=12):
    rng, rows = random.Random(row_format), []
    for _ in range(count):
        prompt, good, bad = ("".join(rng.choices(WORDS, k=rng.randint(2, 9))) for _ in range(3))
        prompt, good, bad = "Say " + prompt, good + ".", bad + "!"
        if "chat" in row_format:
            earlier = [user("sky"), reply("red")] * rng.randint(0, 1)
            prompt, good, bad = [*earlier, user(prompt)], [reply(good)], [reply(bad)]
        row = {"prompt": prompt, "chosen": good, "rejected": bad}
        if "implicit" in row_format:
            row = {"chosen": prompt + good, "rejected": prompt + bad}
        if "tools" in row_format:
            row |= {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
        if "labeled" in row_format:
            row = {"prompt": prompt, "completion": good, "label": rng.random() < 0.5}
        rows.append(row)
    return rows


def trl_trainer(method, rows, tokenizer, folder, *rewards, **options):
    import trl

    args = getattr(trl, f"{method}Config")(folder, use_cpu=True, bf16=False, **options)
    model = tiny.build("llama", vocab_size=len(tokenizer))
    return getattr(trl, f"{method}Trainer")(
        model,
        *(rewards or [tiny.build("llama", vocab_size=len(tokenizer))]),
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )


def segments(data):
    return [[segment.tolist() for segment in example.segments] for example in data.examples]


@pytest.mark.parametrize(
    "row_format", ["text", "chat", "implicit text", "implicit chat", "chat tools"]
)
def test_pairs_match_trl(tokenizer, tmp_path, row_format):
    rows = random_pairs(row_format)
    theirs = trl_trainer("DPO", rows, tokenizer, tmp_path).train_dataset
    options = EncodeOptions(
        allow_dropped_content="tools" in row_format
    )  # Llama 3's template has no tools.
    wanted = [[row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]] for row in theirs]
    assert segments(prompts.encode_preference_pairs(read_rows(rows), tokenizer, options)) == wanted


@pytest.mark.parametrize("row_format", ["labeled text", "labeled chat", "text", "implicit chat"])
def test_labeled_rows_match_trl_in_its_order(tokenizer, tiny_model, tmp_path, row_format):
    rows = random_pairs(row_format)
    every = prompts.encode_unpaired(read_rows(rows), tokenizer, OPTIONS).examples
    options = {"seed": 3, "max_length": max(len(example.segments[0]) for example in every)}
    theirs = trl_trainer("KTO", rows, tokenizer, tmp_path, **options).train_dataset
    tokenizer.save_pretrained(model := shutil.copytree(tiny_model(vocab_size=400), tmp_path / "m"))
    ours = burnish.KTOTrainer(
        model,
        args=burnish.KTOConfig(tmp_path, **options),
        train_dataset=rows,
        processing_class=tokenizer,
    )._encode(read_rows(rows), training=True)
    kept = len(theirs)
    assert 0 < kept < len(ours.examples)
    assert segments(ours)[:kept] == [[row["prompt_ids"], row["completion_ids"]] for row in theirs]
    assert [example.label for example in ours.examples[:kept]] == list(theirs["label"])


@pytest.mark.parametrize("row_format", ["text", "chat tools"])
def test_prompts_match_trl(tokenizer, tmp_path, row_format):
    rows, variables = random_pairs(row_format), {"enable_thinking": False}
    theirs = trl_trainer("GRPO", rows, tokenizer, tmp_path, len, chat_template_kwargs=variables)
    wanted = theirs._tokenize_prompts([row["prompt"] for row in rows])[0]
    options = EncodeOptions(ignore_columns=("tools",))  # TRL does not read that column.
    data = prompts.encode_prompts(read_rows(rows), tokenizer, options, variables)
    assert segments(data) == [[ids] for ids in wanted]
    assert data.stop_token_ids == [tokenizer.eos_token_id] * (row_format != "text")


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("max_length", [1024, 40])
def test_last_messages_match_trl(max_length):
    from trl.experimental.utils import DataCollatorForChatML

    tokenizer = tiny.tokenizer()
    rows = [{"messages": row["prompt"] + [reply("At night")]} for row in random_pairs("chat")]
    data = prompts.encode_last_messages(read_rows(rows), tokenizer, OPTIONS, max_length)
    for row, (prompt, completion) in zip(rows, segments(data), strict=True):
        theirs = SimpleNamespace(**DataCollatorForChatML(tokenizer, max_length=max_length)([row]))
        assert theirs.prompts[0].tolist() == prompt
        assert theirs.labels[0].tolist() == [-100] * len(prompt) + completion
    assert any("left-truncated" in notice for notice in data.notices) == (max_length == 40)


def test_a_string_prompt_beside_whole_chats_is_ignored(tokenizer):
    rows = random_pairs("implicit chat")
    both = read_rows([row | {"prompt": "sky"} for row in rows])
    wanted = segments(prompts.encode_preference_pairs(read_rows(rows), tokenizer, OPTIONS))
    assert segments(prompts.encode_preference_pairs(both, tokenizer, OPTIONS)) == wanted


PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}
LABELED = {"prompt": "a", "completion": "b", "label": True}
CHAT = {"messages": [user("a"), reply("b")]}


@pytest.mark.parametrize(
    ("read", "good", "bad", "message"),
    [
        ("preference_pairs", PAIR, "text", "Write an object"),
        (
            "preference_pairs",
            PAIR,
            {"prompt": "a", "chosen": "b"},
            "no 'rejected'; found 'prompt', 'chosen'",
        ),
        ("preference_pairs", PAIR, PAIR | {"rejected": [reply("c")]}, "but 'rejected' is an array"),
        (
            "preference_pairs",
            PAIR,
            {"chosen": [reply("b")], "rejected": [reply("c")]},
            "share no prompt",
        ),
        ("preference_pairs", PAIR, {"chosen": [user("a"), 3], "rejected": []}, r"chosen\[1\] is 3"),
        ("unpaired", LABELED, LABELED | {"label": 1}, "'label' is 1, which is not a boolean"),
        ("unpaired", LABELED, LABELED | {"label": None}, "'label' is null or missing"),
        ("unpaired", LABELED, PAIR, "no 'completion'"),
        ("prompts", PAIR, {"task": "a"}, "no 'prompt'; found 'task'"),
        ("prompts", PAIR, {"prompt": [user("a")]}, "rows mix text and messages"),
        ("last_messages", CHAT, {"messages": [reply("b")]}, "no prompt before its last message"),
        ("last_messages", CHAT, {"messages": [reply("b"), user("c")]}, "has the role 'user'"),
        ("last_messages", CHAT, {"text": "a"}, "no 'messages'"),
    ],
)
def test_a_bad_row_is_named(read, good, bad, message):
    more = {"prompts": [None], "last_messages": [0]}.get(read, [])
    with pytest.raises(InputError, match=f"^train_dataset, row 1: .*{message}"):
        getattr(prompts, f"encode_{read}")(read_rows([good, bad]), tiny.tokenizer(), OPTIONS, *more)
