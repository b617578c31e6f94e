"""Images in data: decoding, dataset formats, and errors."""

import base64
import http.server
import io
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import vision_models
from PIL import Image, ImageCms
from vision_models import noise_image, row, turn

from burnish import AutoProcessor, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from burnish._native import engine
from burnish.data.vision import image_io
from burnish.errors import InputError, RunError

LIMITS = image_io.ImageLimits(10**6, False)
RED, WHITE, GRAY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def exif_rotated(kind):
    """Stored rotated, with an EXIF orientation tag."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(halves("RGB", RED, WHITE).rotate(90, expand=True), kind, exif=exif)


def paletted():
    image = halves("P", 1, 0)
    image.putpalette([0, 0, 0, *RED])
    return encoded(image, transparency=0)


ODD = {
    "rotated JPEG": (exif_rotated("JPEG"), RED),
    "rotated PNG": (exif_rotated("PNG"), RED),
    "rotated TIFF": (exif_rotated("TIFF"), RED),
    "gray": (encoded(halves("L", 128, 255)), GRAY),
    "one bit": (encoded(halves("1", 0, 1)), (0, 0, 0)),
    "CMYK JPEG": (encoded(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "JPEG"), RED),
    "CMYK with a profile for RGB": (
        encoded(
            halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)),
            "TIFF",
            icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        ),
        RED,
    ),
    "half transparent": (encoded(halves("RGBA", (0, 0, 0, 127), (0, 0, 0, 0))), GRAY),
    "transparent gray": (encoded(halves("LA", (128, 255), (0, 0))), GRAY),
    "a transparent palette": (paletted(), RED),
    "a transparent color": (encoded(halves("RGB", RED, GRAY), transparency=GRAY), RED),
    "16 bits": (encoded(halves("I;16", 128 * 257, 65535)), GRAY),
    "16 bits, one transparent": (encoded(halves("I;16", 128 * 257, 9), transparency=9), GRAY),
    "16 bits, big-endian": (
        encoded(Image.fromarray(np.asarray(halves("I;16", 32896, 65535)).astype(">u2")), "TIFF"),
        GRAY,
    ),
    "16-bit PGM": (encoded(halves("I;16", 128 * 257, 65535), "PPM"), GRAY),
    "floats": (encoded(halves("F", 0.5, 1.0), "TIFF"), GRAY),
    "floats that overshoot": (encoded(halves("F", 0.51, 1.02), "TIFF"), GRAY),
    "an infinity": (encoded(halves("F", 0.5, float("inf")), "TIFF"), GRAY),
    "negative values": (encoded(halves("I", -1000, -200), "TIFF"), (0, 0, 0)),
    "16 bits from white": (encoded(halves("I;16", 127 * 257, 0), "TIFF", tiffinfo={262: 0}), GRAY),
    "damaged EXIF": (encoded(halves("RGB", RED, WHITE), exif=b"Exif\0\0not a TIFF"), RED),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_image_comes_out_as_displayed(name):
    content, left = ODD[name]
    for given in (content, Image.open(io.BytesIO(content))):
        image = image_io.decode(image_io.load_bytes(given, None, LIMITS, print), LIMITS)
        assert (image.mode, image.size) == ("RGB", (32, 16))
        assert np.abs(np.subtract(image.getpixel((4, 8)), left)).max() <= 3
        assert np.abs(np.subtract(image.getpixel((28, 8)), WHITE)).max() <= 3


def chat_row(text, **columns):
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "Noise."}]
    return {"messages": chat, **columns}


@pytest.fixture
def data(tmp_path):
    """Writes rows to a file, beside a.png and b.png."""
    (folder := tmp_path / "data").mkdir()
    noise_image(40, 24).save(folder / "a.png")
    noise_image(17, 43).save(folder / "b.png")

    def write(*rows):
        (folder / "rows.jsonl").write_text("".join(json.dumps(own) + "\n" for own in rows))
        return folder / "rows.jsonl"

    write.folder = folder
    return write


@pytest.fixture
def trainer(vision_model, tmp_path):
    def make(rows, name="qwen2_5_vl", given=None, **options):
        args = SFTConfig(tmp_path / "out", **{"bf16": False, "max_steps": 1} | options)
        return SFTTrainer(str(vision_model(name)), args, train_dataset=rows, **given or {})

    return make


def first_of(trainer):
    return trainer._train_data.first_documents(1)[0]


def test_every_format_and_source_gives_the_same_row(trainer, data, vision_model):
    import datasets

    a, b = (data.folder / name for name in ("a.png", "b.png"))
    chat = [
        turn("user", noise_image(40, 24), noise_image(17, 43), "Why?"),
        turn("assistant", "Noise."),
    ]
    wanted = trainer([{"messages": chat}], assistant_only_loss=True)
    ids = vision_models.inputs_of(vision_model("qwen2_5_vl"), chat)["input_ids"][0].tolist()
    assert first_of(wanted)["input_ids"] == ids
    loss, names = wanted.evaluate([{"messages": chat}])["eval_loss"], ["a.png", "b.png"]

    bare = [{"type": "image", "text": None}] * 2 + [{"type": "text", "text": "Why?"}]
    inline = "data:image/png;base64," + base64.b64encode(b.read_bytes()).decode()
    own = [
        {"type": "image", "url": a.as_uri()},
        {"type": "image_url", "image_url": {"url": inline}},
    ]
    shared = [{"from": "human", "value": "<image><image>Why?"}, {"from": "gpt", "value": "Noise."}]
    tagged = [{"text": "Why?", "tag": "mask"}, {"text": "Noise.", "tag": "no_mask"}]
    stored = datasets.Dataset.from_list(
        [chat_row("Why?", images=[noise_image(40, 24), noise_image(17, 43)])]
    )
    stored.to_parquet(data.folder / "rows.parquet")
    sources = [stored, data.folder / "rows.parquet", [chat_row("Why?", images=[a.read_bytes(), b])]]
    for given in (
        chat_row("Why?", images=names),
        chat_row(bare, images=names),
        chat_row("<image><image>Why?", images=names),
        chat_row([*own, bare[-1]]),
        {"conversations": shared, "image": names},
        {"instruction": "Why?", "output": "Noise.", "Images": names},
        {
            "text_info": tagged,
            "image_info": [{"image_url": n, "matched_text_index": 0} for n in names],
        },
        *sources,
    ):
        source = data(given) if isinstance(given, dict) else given
        assert wanted.evaluate(source)["eval_loss"] == loss, given


def test_plain_text_takes_markers_and_no_image_is_trained(trainer, data, vision_model):
    found = first_of(trainer(data({"text": "See <image> here", "image": "a.png"})))
    text = "See <|vision_start|><|image_pad|><|vision_end|> here<|im_end|>"
    processor = vision_models.loaded_processor(vision_model("qwen2_5_vl"))
    assert found["input_ids"] == processor(text=text, images=noise_image(40, 24))["input_ids"][0]
    assert processor.decode([i for i in found["labels"] if i >= 0]) == "ee  here<|im_end|>"


def test_replies_are_found_after_images_and_each_turn_keeps_its_own(trainer, vision_model):
    chat = [turn("user", "Hi"), turn("assistant", "one"), turn("user", noise_image(40, 24))]
    chat += [
        turn("assistant", "two"),
        turn("user", noise_image(17, 43)),
        turn("assistant", "three"),
    ]
    decode = vision_models.loaded_processor(vision_model("gemma3")).decode
    found = trainer([{"messages": chat}], "gemma3", split_turns=True)._train_data.first_documents(9)
    assert [len(own.get("images", ())) for own in found] == [0, 1, 2]
    replies = [decode([i for i in own["labels"] if i >= 0]).partition("<")[0] for own in found]
    assert replies == ["one", "two", "three"]


@pytest.mark.parametrize(("name", "num_images"), [("qwen3_vl", 1), ("gemma3", 4)])
def test_a_video_is_a_list_of_frames_or_a_folder(trainer, data, name, num_images):
    (data.folder / "clip").mkdir()
    frames = [f"clip/{number}.png" for number in (8, 9, 10, 11)]
    for seed, frame in enumerate(frames):
        noise_image(24, 16, seed).save(data.folder / frame)
    listed = trainer(data(chat_row("<video>What?", videos=[frames])), name)._train_data
    assert listed.count_images()[0] == num_images
    assert (
        trainer(data(chat_row("What?", video="clip")), name)._train_data.fingerprint
        == listed.fingerprint
    )


BAD = {
    r"the image '.*gone.png' is missing": chat_row("?", images=["gone.png"]),
    r"the image '.*cut.png' is corrupt \(": chat_row("?", images=["cut.png"]),
    r"the image '.*rows.jsonl' is corrupt, or none of JPEG": chat_row("?", images=["rows.jsonl"]),
    r"the image '.*big.png' has 90 x 90 pixels, more than 5,000": chat_row("?", images=["big.png"]),
    "the image 'https://.*' is a URL": chat_row("?", images=["https://example.invalid/a.png"]),
    "the row has 2 images, but 1 marker ": chat_row("<image>", images=["a.png", "b.png"]),
    "the row has 1 image, but 2 markers": chat_row([{"type": "image"}] * 2, images=["a.png"]),
    "the row has 0 images, but 1 marker ": chat_row("<image>"),
    "the row has 0 images and videos, which take 0": chat_row("<|image_pad|>"),
    "the row has 1 images and videos, but its rendered": chat_row(
        "<|image_pad|>" * 2, image="a.png"
    ),
    "an image is 7": chat_row("?", images=[7]),
    "a video is 'a.mp4'. Give a list of its frames": chat_row("<video>", videos=["a.mp4"]),
    "a video's frames have the sizes": chat_row("<video>", videos=[["a.png", "b.png"]]),
    "the processor failed on the image of 1000 x 1": chat_row("?", images=["thin.png"]),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_image_is_reported_with_its_file_and_line(trainer, data, words):
    (data.folder / "cut.png").write_bytes((data.folder / "a.png").read_bytes()[:900])
    noise_image(90, 90).save(data.folder / "big.png")
    noise_image(1000, 1).save(data.folder / "thin.png")
    path = data(chat_row("?", images=["a.png"]), BAD[words])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: {words}"):
        trainer(path, max_image_pixels=5000)
    assert trainer(path, max_image_pixels=5000, skip_bad_rows=True)._train.skipped == 1


def test_a_url_is_fetched_once_and_only_if_that_is_allowed(trainer):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(encoded(noise_image(40, 24)))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [chat_row("?", images=[f"http://127.0.0.1:{server.server_port}/a.png"])]
        with pytest.raises(InputError, match="allow_image_urls"):
            trainer(rows)
        assert requests == []
        trainer(rows, allow_image_urls=True, max_steps=2).train()
        server.shutdown()
    assert requests == ["/a.png"]


def test_truncation_never_cuts_through_an_image(trainer):
    rng = random.Random(0)
    chats = [
        [
            turn(
                role,
                *[noise_image(rng.randint(8, 40), 24)] * (role == "user"),
                "x" * rng.randint(1, 9),
            )
            for role in ("user", "assistant") * 3
        ]
        for _ in range(6)
    ]
    made = trainer([{"messages": chat} for chat in chats], "idefics3", max_length=None)
    whole = made._train_data.first_documents(6)
    for limit in range(20, max(len(own["input_ids"]) for own in whole), 7):
        for cut, own in zip(
            made._train.build(max_length=limit).first_documents(6), whole, strict=True
        ):
            ends = {p["first_token"]: p["first_token"] + p["tokens"] for p in own["images"]}
            length = next((first for first, end in ends.items() if first < limit < end), limit)
            assert cut["input_ids"] == own["input_ids"][:length]
            assert len(cut.get("images", ())) == sum(end <= limit for end in ends.values())


@pytest.mark.parametrize(
    "options",
    [
        {"truncation_mode": "keep_end", "max_length": 1024},
        {"packing": True, "packing_strategy": "wrapped"},
    ],
)
def test_what_could_separate_an_image_from_its_text_is_rejected(trainer, options):
    with pytest.raises(InputError, match="row 0 has an image, which"):
        trainer([row(noise_image(24, 24))], **options)


def test_cached_tokens_follow_the_image_files(trainer, data):
    path = data(chat_row("?", images=["a.png"]), chat_row("?", images=["b.png"]))
    first, again = trainer(path), trainer(path)
    assert again._train.sources[0][1].was_cached
    assert again._train_data.statistics["duplicates"]["count"] == 0
    noise_image(40, 24, seed=1).save(data.folder / "a.png")
    assert trainer(path)._train_data.fingerprint != first._train_data.fingerprint
    with pytest.raises(RunError, match=r"a\.png' changed during the run"):
        again.train()


def test_cached_tokens_follow_a_folders_frames_and_where_a_path_leads(trainer, data, monkeypatch):
    (clip := data.folder / "clip").mkdir()
    (elsewhere := data.folder.parent / "elsewhere").mkdir()
    noise_image(40, 24).save(clip / "0.png")
    noise_image(40, 24).save(elsewhere / "c.png")
    monkeypatch.chdir(elsewhere)
    path = data(chat_row("?", videos=["clip"]), chat_row("?", images=["c.png"]))
    seen = [trainer(path)._train_data.fingerprint]
    assert trainer(path)._train.sources[0][1].was_cached
    for added in (clip / "1.png", data.folder / "c.png"):
        noise_image(40, 24, seed=1).save(added)
        assert trainer(path)._train_data.fingerprint not in seen
        seen.append(trainer(path, dataset_cache=False)._train_data.fingerprint)


def test_images_are_read_from_a_turn_or_an_array_and_never_silently_dropped(trainer, data, capsys):
    both = [str(data.folder / name) for name in ("a.png", "b.png")]
    in_a_turn = chat_row("?")
    in_a_turn["messages"][0]["images"] = both
    wanted = first_of(trainer([chat_row("?", images=both)]))
    for own in (
        in_a_turn,
        chat_row("?", images=np.array(both)),
        chat_row("?", images=str(np.array(both))),
    ):
        assert first_of(trainer([own])) == wanted
    assert "image" not in capsys.readouterr().err.replace("  images: ", "")
    with pytest.raises(InputError, match="Add image=image_path to dataset_columns"):
        trainer([chat_row("?", image_path=both[0])])
    trainer([chat_row("?", image_path=both[0])], ignore_columns=["image_path"])
    assert "no row has an image" in capsys.readouterr().err
    swapped = [{"type": "image", "index": 1}, {"type": "image", "index": 0}]
    indexed = chat_row([*swapped, {"type": "text", "value": "?"}], images=both[::-1])
    assert first_of(trainer([indexed])) == wanted


def test_a_resumed_run_warns_of_changed_processor_settings(trainer, capsys):
    rows = [row(noise_image(40, 24))]
    trainer(rows).train()
    trainer(rows, max_steps=2, processor_kwargs={"do_normalize": False}).train(True)
    assert "processor_kwargs" in capsys.readouterr().err


def test_workers_give_the_same_images(trainer, data, monkeypatch):
    monkeypatch.setattr("burnish.data.readers.reader.CHUNK_ROWS", 2)
    path = data(*(chat_row(f"{i}?", images=["a.png", "b.png"][i % 3 :]) for i in range(9)))
    one, several = (trainer(path, dataset_num_proc=n, dataset_cache=False) for n in (1, 2))
    assert several._train_data.fingerprint == one._train_data.fingerprint
    assert several._train_data.count_images()[0] == 9


def test_the_processors_settings_are_used_and_saved(trainer, vision_model, tmp_path):
    rows, size = [row(noise_image(40, 40))], {"shortest_edge": 64, "longest_edge": 256}
    processor = AutoProcessor.from_pretrained(vision_model("qwen2_5_vl"), size=size)
    for options in (
        {"processor_kwargs": {"size": size}},
        {"given": {"processing_class": processor}},
    ):
        made = trainer(rows, overwrite_output_dir=True, **options)
        assert first_of(made)["images"][0]["width"] == 16
        made.train()
        saved = AutoProcessor.from_pretrained(tmp_path / "out")
        assert saved.image_processor(noise_image(40, 40))["image_grid_thw"].tolist() == [[1, 4, 4]]
        assert saved.chat_template == processor.chat_template
    with pytest.raises(InputError, match="no setting 'max_pixel'"):
        trainer(rows, processor_kwargs={"max_pixel": 1})


def test_a_model_or_a_method_without_vision_rejects_images(tiny_model, vision_model, tmp_path):
    rows = [row(noise_image(24, 24))]
    with pytest.raises(InputError, match="use a vision-language model"):
        SFTTrainer(str(tiny_model()), SFTConfig(tmp_path), train_dataset=rows)
    with pytest.raises(InputError, match="Remove the freeze_"):
        SFTTrainer(
            str(tiny_model()), SFTConfig(tmp_path, freeze_projector=True), train_dataset=rows
        )
    with pytest.raises(InputError, match="cannot train on images"):
        given = {"train_dataset": rows, "reward_funcs": "think_format_reward"}
        GRPOTrainer(str(vision_model("gemma3")), args=GRPOConfig(tmp_path), **given)


def test_generate_chat_and_inspect_understand_images(burnish, data, vision_model, monkeypatch):
    folder, (a, b) = vision_model("qwen3_vl"), (data.folder / n for n in ("a.png", "b.png"))
    theirs, processor = vision_models.reference(folder), vision_models.loaded_processor(folder)
    words = ("--model_name_or_path", folder, "--max_new_tokens", 5, "--temperature", 0, "--json")

    def greedy(inputs):
        with torch.no_grad():
            return theirs.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:].tolist()

    text = "A <|vision_start|><|image_pad|><|vision_end|> is"
    wanted = greedy(processor(text=text, images=noise_image(40, 24), return_tensors="pt"))
    assert (
        burnish("generate", *words, "--prompt", "A <image> is", "--image", a)[0]["token_ids"]
        == wanted
    )

    shown = [
        burnish("chat", *words, "--prompt", "?", *given)[0]
        for given in (("--image", a, b), ("--image", a, "--image", b))
    ]
    assert shown[0] == shown[1]

    monkeypatch.setattr("sys.stdin", io.StringIO(f"One\n/image {b}\nTwo\n"))
    output = burnish("chat", *words, "--image", a)[0]
    chat = [
        turn("user", noise_image(40, 24), "One"),
        turn("assistant", output["messages"][1]["content"]),
    ]
    chat.append(turn("user", noise_image(17, 43), "Two"))
    assert output["token_ids"] == greedy(
        vision_models.inputs_of(folder, chat, add_generation_prompt=True)
    )

    words = ("inspect", *words[:2], "--dataset_name", data(chat_row("?", images=["a.png"])))
    assert "user\n[image: 1 x 40 x 24 pixels, 17 tokens]" in burnish(*words)[0].replace(
        "\u27e7", ""
    )
    assert burnish(*words, "--json")[0]["images"] == 1


def test_a_config_of_paddleformers_trains_a_vision_language_model(
    burnish, data, vision_model, tmp_path
):
    config = {
        "stage": "VL-SFT",
        "model_name_or_path": str(vision_model("paddleocr_vl")),
        "train_dataset_path": str(data(chat_row("<image>OCR:", images=["./a.png"]))),
        "fine_tuning": "lora",
        "freeze_config": "freeze_vision freeze_aligner",
        "output_dir": str(tmp_path / "out"),
        "max_steps": 1,
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    burnish("train", tmp_path / "run.yaml")
    targets = json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]
    assert {name.split(".")[1] for name in targets} == {"language_model"}


def test_a_stored_image_still_opens(trainer):
    made = trainer([chat_row("?", images=[noise_image(16, 8)])])
    corpus = engine.Corpus.open(
        str(Path(__file__).parents[2] / "fixtures/tokens-v1/pictures.tokens")
    )
    made._vision_processor.attach(corpus.image_store)
    stored, model = engine.Dataset.mixed([(corpus, "{}")], "{}", "{}"), made.model.native
    assert engine.evaluate(model, stored) == engine.evaluate(model, made._train_data)
