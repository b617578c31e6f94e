"""The engine's model behind the methods that scripts written for transformers call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from burnish._native import engine
from burnish.config.inference import LoadOptions
from burnish.console import emit_notices, note
from burnish.data.vision.pixels import PROCESSOR_INPUTS, split_pixels
from burnish.devices import pick_device
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models import generation
from burnish.models.config import ModelConfig
from burnish.models.processor import copy_processor_files
from burnish.models.saving import ModelSaver, SaveTarget
from burnish.output import folder as output_folder
from burnish.tokenizer.auto import load_tokenizer


class GenerationConfig(SimpleNamespace):
    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


class AutoModelForCausalLM:
    """A causal language model, with its adapter if it has one. `native` is the engine's model."""

    def __init__(
        self,
        source: ModelSource,
        dtype: str | None,
        device: str,
        exact: bool = False,
        mesh: engine.Mesh | None = None,
        mtp: bool = False,
    ) -> None:
        if dtype in (None, "auto"):
            dtype = "bfloat16" if source.dtype == "bfloat16" else "float32"
        self._source = source
        self.generation_config = GenerationConfig(**source.generation_config)
        quantization = source.quantization
        if quantization is None and source.adapter:
            quantization = engine.adapter_quantization(source.adapter)
        how = (str(dtype), device, exact and not quantization)
        if source.scratch_config:
            self.native = engine.Model.random(
                source.scratch_config,
                source.seed % 2**64,
                *how[:2],
                not quantization,
                mesh,
                mtp,
                quantization or None,
            )
        else:
            self.native = engine.Model(
                str(source.folder),
                *how,
                False,
                mesh,
                mtp,
                quantization or None,
                source.adapter,
                not source.allow_other_base,
            )
        # Read now, since a run may replace the folder.
        self._processor_files = {} if source.scratch_config else copy_processor_files(source)
        self._config = ModelConfig(self.native.config_json)
        note(*self.native.notices)
        self.saver = ModelSaver(source, self.native, exact, mtp, self._config.apply)
        self.saved_folders: set[Path] = set()  # Folders that this model may write to again.
        self._copies: list[Path] = []  # One stands in for the source, should that be deleted.
        self._said: set[str] = set()

    @classmethod
    def from_pretrained(cls, name: str | Path, **given: Any) -> "AutoModelForCausalLM":
        """Loads a hub model, a model folder, or an adapter folder together with its base."""
        options = LoadOptions(**given)
        emit_notices(*options.notices())
        device = pick_device(options.device, plugin=options.device_plugin)
        source = ModelSource.find(name, options.revision, weights=True).with_options(options)
        return cls(source, options.dtype, device, mtp=options.mtp)

    @classmethod
    def from_config(cls, config: Any, seed: int = 42, **given: Any) -> "AutoModelForCausalLM":
        """A model with its family's initial weights, from a dict or a config of transformers."""
        options = LoadOptions(**given)
        emit_notices(*options.notices())
        device = pick_device(options.device, plugin=options.device_plugin)
        source = ModelSource.of_config(config, seed).quantized(options.quantization_format())
        return cls(source, options.dtype, device, mtp=options.mtp)

    def resize_token_embeddings(
        self, new_num_tokens: int, *, seed: int = 42, exact: bool = True
    ) -> None:
        """Adds rows to the embedding and the head, near the mean of the others.

        Without `exact`, weights keep only the bits that are computed with.
        """
        if new_num_tokens != self.native.vocab_size:
            self.native = self.saver.before_modifying(self.native, exact)
            self.native = self.native.with_vocab_size(new_num_tokens, seed % 2**64, exact)
            self._config.set_vocab_size(new_num_tokens)

    @property
    def config(self) -> ModelConfig:
        return self._config

    @config.setter
    def config(self, config: Any) -> None:
        self._config.update(config.to_dict())

    @property
    def source(self) -> ModelSource:
        if self._copies and not self.native.has_adapter and not self._source.config:
            kept = [folder for folder in self._copies if (folder / "config.json").exists()]
            if kept:
                self.source = ModelSource.find(kept[-1])
        return self._source

    @source.setter
    def source(self, source: ModelSource) -> None:
        """The folder that now holds these weights, and is the base of any adapter added later."""
        self.native.set_base(source.folder)
        self.saver.set_result(source)
        self._source, self._copies = source, []

    @property
    def device(self) -> torch.device:
        return torch.device(self.native.device)

    @property
    def dtype(self) -> torch.dtype:
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(
            self.native.dtype, torch.float32
        )

    def num_parameters(self, only_trainable: bool = False) -> int:
        return self.native.num_parameters(only_trainable)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.native.state_dict()

    def eval(self) -> "AutoModelForCausalLM":
        """Dropout acts only inside a trainer, so there is no mode to change."""
        return self

    def _take_pictures(self, given: dict[str, Any]) -> list[Any] | None:
        """Takes what a processor gave out of a call's arguments."""
        if not hasattr(self.config, "vision_config"):
            if given.get("pixel_values") is not None:
                raise InputError("the model reads only text. Leave out pixel_values.")
            return None
        patch = engine.model_info(self.native.config_json)["vision"]["patch_size"]
        found = split_pixels(
            {name: given.pop(name, None) for name in PROCESSOR_INPUTS}, patch, by_tile=True
        )
        return [(engine.ImageInfo(0, 0, *own[1:], 0), own.values) for own in found]

    def __call__(self, input_ids: Any, attention_mask: Any = None, **given: Any) -> SimpleNamespace:
        """Gives `.logits`: fp32 [rows, tokens, vocabulary], zero at padding, with no gradient."""
        self._config.apply(self.native)
        _, mask, rows = generation.unpad(input_ids, attention_mask)
        pictures = self._take_pictures(given)
        if given:
            raise TypeError(f"the model takes no argument {min(given)!r}")
        flat = self.native.logits(rows, pictures)
        logits = flat.new_zeros(*mask.shape, flat.shape[-1])
        logits[mask.to(flat.device)] = flat
        return SimpleNamespace(logits=logits)

    def generate(
        self,
        input_ids: Any = None,
        generation_config: Any = None,
        *,
        attention_mask: Any = None,
        streamer: Any = None,
        tokenizer: Any = None,
        **given: Any,
    ) -> torch.Tensor:
        """Returns each row of `input_ids` followed by its new tokens.

        `tokenizer` reads `stop_strings`, and is by default the one in the model's folder.
        """
        self._config.apply(self.native)
        input_ids = given.pop("inputs", input_ids)
        pictures = self._take_pictures(given)
        if generation_config is not None:
            fields = generation_config.to_dict().items()
            given = {
                name: value
                for name, value in fields
                if value is not None and not name.startswith(("_", "transformers_"))
            } | given
        options, notices = generation.resolve_options(self.generation_config.to_dict(), given)
        note(*(notice for notice in notices if notice not in self._said))
        self._said.update(notices)
        if options.stop_strings and tokenizer is None:
            tokenizer = load_tokenizer(self.source)
        stop = generation.stop_criterion(options.stop_strings, tokenizer)
        return generation.generate(
            self.native, input_ids, attention_mask, options, streamer, stop, pictures
        )

    def prepare_save(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Applies changes to `config`, and returns `files` with the model's own small files."""
        self._config.apply(self.native)
        # A processor's files are one set, so the base's are not mixed with another's.
        has_processor = any(name.endswith("processor_config.json") for name in files)
        own = generation.generation_config_file(self.generation_config.to_dict())
        return {**({} if has_processor else self._processor_files), **own, **files}

    def save_pretrained(
        self,
        save_directory: str | Path,
        *,
        dtype: str | None = None,
        overwrite: bool = False,
        files: Mapping[str, bytes] | None = None,
        max_shard_size: str | int = "5GB",
        inputs: Sequence[Path] = (),
    ) -> None:
        """Writes the adapter if there is one, or else the model. Other models are kept safe."""
        folder = Path(save_directory).expanduser().resolve()
        shard_bytes = engine.parse_size("max_shard_size", str(max_shard_size))
        beside = self.prepare_save(files or {})
        dtype = LoadOptions(dtype=dtype).dtype
        output_folder.check_save(self, folder, beside, overwrite, inputs)
        self.saver.save(self.native, self.source, SaveTarget(folder, beside, shard_bytes), dtype)
        self.saved_folders.add(folder)
        if not self.native.has_adapter and not self._source.scratch_config:
            self._copies.append(folder)


AutoModelForImageTextToText = AutoModelForCausalLM
