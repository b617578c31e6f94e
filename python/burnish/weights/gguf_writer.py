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
ELEMENTS_AT_ONCE = 1 << 20


def in_pairs(rows: Array, heads: int, back: bool = False) -> Array:
    """Lets the two halves of each head's rows take turns, or goes `back` from that."""
    split = (heads, -1, 2) if back else (heads, 2, -1)
    return rows.reshape(*split, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class GgufWriter:
    def __init__(
        self,
        model: engine.StoredModel,
        name: str,
        kind: str,
        tokenizer: Any,
        stops: list[int],
    ) -> None:
        self.model, self.name, self.kind = model, name, DEFAULTS.get(kind, kind)
        self.layout, self.shapes = engine.GgufLayout(model), model.shapes
        self.settings: dict[str, Any] = {"quantization": self.kind}
        sizes = self.layout.settings
        self.vocabulary = GgufVocab(tokenizer, int(sizes["vocab_size"]), stops)
        own = self.layout.architecture
        architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == own)
        names = gguf.get_tensor_name_map(architecture, int(sizes["block_count"]))
        self.tensors = {
            str(names.get_name(tensor.name, (".weight", ".bias"))): tensor
            for tensor in self.layout.tensors
        }
        note(*self.layout.notices)
        odd = [tensor for tensor in self.tensors.values() if self.type_of(tensor) == Type.F16]
        if odd and self.kind != "f16":
            note(f"{len(odd)} tensors stay in f16: their rows do not divide into blocks of 32.")

    def type_of(self, tensor: "engine.GgufTensor") -> Type:
        wanted = Type[self.kind.upper()]
        if tensor.is_exact:
            return Type.F32
        if self.shapes[tensor.parts[0]][-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return Type.F16
        return Type.Q8_0 if wanted == Type.Q4_0 and tensor.is_lm_head else wanted

    def byte_shape(self, tensor: "engine.GgufTensor") -> tuple[int, ...]:
        is_stack = tensor.parts != [tensor.name]
        shape = [len(tensor.parts)] * is_stack + self.shapes[tensor.parts[0]]
        return tuple(gguf.quant_shape_to_byte_shape(shape, self.type_of(tensor)))

    def encoded(self, tensor: "engine.GgufTensor") -> Array:
        kind, shape = self.type_of(tensor), self.shapes[tensor.parts[0]]
        stored = np.empty(self.byte_shape(tensor), np.uint8)
        is_whole = tensor.permuted_heads or len(shape) == 1
        step = shape[0] if is_whole else max(ELEMENTS_AT_ONCE // shape[-1], 1)
        done = 0
        for part in tensor.parts:
            for first in range(0, shape[0], step):
                count = min(step, shape[0] - first)
                rows = self.model.read(part, first, count, bounded_by(kind)).numpy()
                rows = in_pairs(rows, tensor.permuted_heads) if tensor.permuted_heads else rows
                piece = gguf.quantize(rows + tensor.offset if tensor.offset else rows, kind)
                stored.reshape(-1)[done : done + piece.nbytes] = piece.view(np.uint8).reshape(-1)
                done += piece.nbytes
        return stored

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        # llama.cpp gives a model with this in its name Phi-3's handling of special tokens.
        writer.add_name(re.sub("(?i)(phi)-?3", r"\1 3", self.name))
        group = "ALL" if self.kind == "f32" else "MOSTLY"
        writer.add_file_type(gguf.LlamaFileType[f"{group}_{self.kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.layout.settings.items():
            adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32}
            adders.get(type(value), writer.add_string)(f"{self.layout.architecture}.{key}", value)
        self.vocabulary.add_to(writer)

    def write(self, destination: engine.OutputFolder) -> tuple[Path, engine.StoredModel]:
        shapes = {name: self.byte_shape(tensor) for name, tensor in self.tensors.items()}
        total = sum(map(math.prod, shapes.values()))
        path = destination.begin(total) / FILE
        writer = gguf.GGUFWriter(path, self.layout.architecture)
        self.describe(writer)
        for name, shape in shapes.items():
            kind = self.type_of(self.tensors[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        divisors = np.array(self.layout.rope_freq_factors, np.float32)
        if divisors.size:
            writer.add_tensor_info(
                "rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with progress_bar("writing") as progress:
                for tensor in self.tensors.values():
                    writer.write_tensor_data(self.encoded(tensor))
                    progress(min(path.stat().st_size / total, 1))
            if divisors.size:
                writer.write_tensor_data(divisors)
        finally:
            writer.close()
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return path.parent, self.read_back(path)

    def read_back(self, path: Path) -> engine.StoredModel:
        places = {
            part: (self.tensors[stored.name], stored, index)
            for stored in gguf.GGUFReader(path).tensors
            if stored.name in self.tensors
            for index, part in enumerate(self.tensors[stored.name].parts)
        }

        def read(name: str, first: int, count: int) -> torch.Tensor:
            (tensor, stored, index), shape = places[name], self.shapes[name]
            data = stored.data.reshape(len(tensor.parts), shape[0], -1)[index]
            data = (
                in_pairs(data, tensor.permuted_heads, back=True) if tensor.permuted_heads else data
            )
            data = data[first : first + count] if len(shape) > 1 else data
            return torch.tensor(gguf.dequantize(data, stored.tensor_type) - tensor.offset)

        return self.model.with_reader(read)


def bounded_by(kind: Type) -> str:
    """The type whose range the values must lie in. Blocks have their scales in fp16."""
    return {Type.F32: "float32", Type.BF16: "bfloat16"}.get(kind, "float16")
