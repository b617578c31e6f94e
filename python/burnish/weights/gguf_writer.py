"""Writes a model as one GGUF file, and reads it back."""

import math
import os
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from burnish._native import engine
from burnish.console import note
from burnish.logging.progress import progress_bar
from burnish.weights.gguf_vocab import GgufVocab

Array = np.ndarray[Any, Any]

FILE = "model.gguf"
DEFAULTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
CHUNK_ELEMENTS = 1 << 20


def permute_heads(rows: Array, heads: int, inverse: bool = False) -> Array:
    """Interleaves the two halves of each head's rows, for llama.cpp's RoPE layout."""
    split = (heads, -1, 2) if inverse else (heads, 2, -1)
    return rows.reshape(*split, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class GgufWriter:
    def __init__(
        self,
        model: engine.StoredModel,
        name: str,
        ggml_type: str,
        tokenizer: Any,
        stops: list[int],
    ) -> None:
        self.model, self.name, self.ggml_type = model, name, DEFAULTS.get(ggml_type, ggml_type)
        self.layout, self.shapes = engine.GgufLayout(model), model.shapes
        self.settings: dict[str, Any] = {"quantization": self.ggml_type}
        sizes = self.layout.metadata
        self.vocab = GgufVocab(tokenizer, int(sizes["vocab_size"]), stops)
        architecture_name = self.layout.architecture
        architecture = next(
            key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture_name
        )
        names = gguf.get_tensor_name_map(architecture, int(sizes["block_count"]))
        self.tensors = {
            str(names.get_name(tensor.name, (".weight", ".bias"))): tensor
            for tensor in self.layout.tensors
        }
        note(*self.layout.notices)
        fallbacks = [tensor for tensor in self.tensors.values() if self.type_of(tensor) == Type.F16]
        if fallbacks and self.ggml_type != "f16":
            note(
                f"{len(fallbacks)} tensors stay in f16: their rows do not divide into blocks of 32."
            )

    def type_of(self, tensor: "engine.GgufTensor") -> Type:
        wanted = Type[self.ggml_type.upper()]
        if tensor.keep_fp32:
            return Type.F32
        if self.shapes[tensor.parts[0]][-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return Type.F16
        return Type.Q8_0 if wanted == Type.Q4_0 and tensor.is_lm_head else wanted

    def byte_shape(self, tensor: "engine.GgufTensor") -> tuple[int, ...]:
        is_stack = tensor.parts != [tensor.name]
        shape = [len(tensor.parts)] * is_stack + self.shapes[tensor.parts[0]]
        return tuple(gguf.quant_shape_to_byte_shape(shape, self.type_of(tensor)))

    def encoded(self, tensor: "engine.GgufTensor") -> Array:
        ggml_type, shape = self.type_of(tensor), self.shapes[tensor.parts[0]]
        stored = np.empty(self.byte_shape(tensor), np.uint8)
        is_whole = tensor.permuted_heads or len(shape) == 1
        step = shape[0] if is_whole else max(CHUNK_ELEMENTS // shape[-1], 1)
        done = 0
        for part in tensor.parts:
            for first in range(0, shape[0], step):
                count = min(step, shape[0] - first)
                rows = self.model.read(part, first, count, range_dtype(ggml_type)).numpy()
                rows = permute_heads(rows, tensor.permuted_heads) if tensor.permuted_heads else rows
                chunk = gguf.quantize(rows + tensor.offset if tensor.offset else rows, ggml_type)
                stored.reshape(-1)[done : done + chunk.nbytes] = chunk.view(np.uint8).reshape(-1)
                done += chunk.nbytes
        return stored

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        # llama.cpp applies Phi-3's special token handling to any model with that in its name.
        writer.add_name(re.sub("(?i)(phi)-?3", r"\1 3", self.name))
        group = "ALL" if self.ggml_type == "f32" else "MOSTLY"
        writer.add_file_type(gguf.LlamaFileType[f"{group}_{self.ggml_type.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.layout.metadata.items():
            adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32}
            adders.get(type(value), writer.add_string)(f"{self.layout.architecture}.{key}", value)
        self.vocab.add_to(writer)

    def write(self, output: engine.OutputFolder) -> tuple[Path, engine.StoredModel]:
        shapes = {name: self.byte_shape(tensor) for name, tensor in self.tensors.items()}
        total = sum(map(math.prod, shapes.values()))
        path = output.begin(total) / FILE
        writer = gguf.GGUFWriter(path, self.layout.architecture)
        self.add_metadata(writer)
        for name, shape in shapes.items():
            ggml_type = self.type_of(self.tensors[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), ggml_type)
        rope_factors = np.array(self.layout.rope_freq_factors, np.float32)
        if rope_factors.size:
            writer.add_tensor_info(
                "rope_freqs.weight", rope_factors.shape, rope_factors.dtype, rope_factors.nbytes
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with progress_bar("writing") as progress:
                for tensor in self.tensors.values():
                    writer.write_tensor_data(self.encoded(tensor))
                    progress(min(path.stat().st_size / total, 1))
            if rope_factors.size:
                writer.write_tensor_data(rope_factors)
        finally:
            writer.close()
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return path.parent, self.read_back(path)

    def read_back(self, path: Path) -> engine.StoredModel:
        locations = {
            part: (self.tensors[stored.name], stored, index)
            for stored in gguf.GGUFReader(path).tensors
            if stored.name in self.tensors
            for index, part in enumerate(self.tensors[stored.name].parts)
        }

        def read(name: str, first: int, count: int) -> torch.Tensor:
            (tensor, stored, index), shape = locations[name], self.shapes[name]
            data = stored.data.reshape(len(tensor.parts), shape[0], -1)[index]
            data = (
                permute_heads(data, tensor.permuted_heads, inverse=True)
                if tensor.permuted_heads
                else data
            )
            data = data[first : first + count] if len(shape) > 1 else data
            return torch.tensor(gguf.dequantize(data, stored.tensor_type) - tensor.offset)

        return self.model.with_reader(read)


def range_dtype(ggml_type: Type) -> str:
    """The dtype whose range the values must fit. Quantized blocks have fp16 scales."""
    return {Type.F32: "float32", Type.BF16: "bfloat16"}.get(ggml_type, "float16")
