"""How the makers of quantised checkpoints store a matrix of n outputs and k inputs.

A scheme is made from a `quantization_config`. It lists the storages that this allows, and the tensors decide among
them: layers differ, and the lists of layers to skip are patterns that each maker reads in its own way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from moefuse.formats import quantize
from moefuse.formats._blocks import E2M1, E4M3, INT4, INT8, MAX_BLOCK, Block, Layout, pack_nibbles, unpack_nibbles
from moefuse.formats.packed import FORMATS
from moefuse.integrations._quantized.storage import ZEROS, Constant, Field, Shape, Storage

Config = dict[str, Any]
#: Takes n, k, and 0 for a matrix on its own or, for one of a stack, its parts: 2 with a gate half and an up half.
Scheme = Callable[[int, int, int], Iterator[Storage]]

_FP8, _BYTES, _WORDS = (torch.float8_e4m3fn,), (torch.uint8,), (torch.int32,)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_POWERS = (torch.uint8, torch.float8_e8m0fnu)


def scheme_of(config: Config) -> Scheme:
    """Raises, and names what it cannot read."""
    if (method := config.get("quant_method")) not in tuple(_SCHEMES):
        _refuse("quant_method", method, _SCHEMES)
    _float_matrices(config)
    scheme = partial(_SCHEMES[method], config)
    list(scheme(0, 0, 1))  # So that its options are checked before anything is downloaded.
    return scheme


def skip(config: Config, stems: list[str]) -> None:
    """Tells the scheme's own loaders that these matrices are floats."""
    name, listed = _float_matrices(config)
    if isinstance(listed, dict):
        config[name] = {f"-:^{re.escape(stem)}$": {} for stem in stems} | listed
    else:
        config[name] = list(dict.fromkeys([*listed, *stems]))


def _float_matrices(config: Config) -> tuple[str, Config | list[str]]:
    """The entry that lists them, and its value."""
    if config["quant_method"] == "gptq":
        return "dynamic", _section(config, "dynamic")
    name = "ignore" if config["quant_method"] in ("compressed-tensors", "modelopt") else "modules_to_not_convert"
    listed = config.get(name) or []
    is_sound = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
    return name, listed if is_sound else _refuse(name, listed)


def _refuse(option: str, value: Any, known: Any = ()) -> NoReturn:
    choices = f"; it reads {', '.join(map(str, known))}" if known else ""
    raise ValueError(f"moefuse cannot read a checkpoint whose quantization_config has {option}={value!r}{choices}")


def _option(config: Config, name: str, known: Sequence[Any], default: Any = None) -> Any:
    value = default if config.get(name) is None else config[name]
    value = value.lower() if isinstance(value, str) else value
    return known[known.index(value)] if value in known else _refuse(name, config.get(name), known)


def _section(config: Config, name: str) -> Config:
    """An entry that is an object, or else absent."""
    value = config.get(name) or {}
    return value if isinstance(value, dict) else _refuse(name, value)


def _size(name: str, value: Any) -> int:
    return value if type(value) is int and 0 < value <= MAX_BLOCK else _refuse(name, value)


def _block(name: str, value: Any) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2:
        _refuse(name, value)
    return _size(name, value[0]), _size(name, value[1])


def _group(size: Any, k: int) -> Block:
    return 1, max(k, 1) if size in (None, -1) else _size("group_size", size)


def _scaled(element: int, block: Block, n: int, k: int, dtypes: Any = _FLOATS) -> tuple[Layout, Field]:
    layout = Layout(element, max(block[0], 1), max(block[1], 1))
    shape = layout.scale_shape(n, k)
    shapes: list[Shape] = [shape, *([shape[:1]] if shape[1] == 1 else []), *([()] if shape == (1, 1) else [])]
    return layout, Field("scale", dtypes, tuple(shapes))


def _codes(dtypes: Any, *shape: int, **order: Any) -> Field:
    return Field("codes", dtypes, (shape,), **order)


def _fp8(n: int, k: int, block: Block, codes: str, scale: str) -> Storage:
    layout, scales = _scaled(E4M3, block, n, k, _FLOATS + _POWERS)
    return Storage(layout, {codes: _codes(_FP8, n, k), scale: scales}, {".weight_zero_point": ZEROS})


def _mxfp4(n: int, k: int, codes: str, scale: str, *row: int) -> Storage:
    layout, scales = _scaled(E2M1, (1, 32), n, k, _POWERS)
    return Storage(layout, {codes: _codes((torch.uint8, torch.int8), n, *row or [k // 2]), scale: scales})


def _nvfp4(n: int, k: int, codes: str, whole: str, part: str) -> Storage:
    layout, scales = _scaled(E2M1, (1, 16), n, k, _FP8)
    outer = Field(part, (torch.float32,), ((), (1,)))
    return Storage(layout, {codes: _codes(_BYTES, n, k // 2), ".weight_scale": scales, whole: outer})


def _gpt_oss(_config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    if stacked:
        yield _mxfp4(n, k, "_blocks", "_scales", k // 32, 16)


def _deepseek(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    """`weight_scale_inv` multiplies, despite its name. The block comes from the config, as the last may be ragged."""
    size = config.get("weight_block_size", [1, 32] if config["quant_method"] == "mxfp8" else None)
    blocks = [(n, k), (1, k)] if size is None else [_block("weight_block_size", size)]
    for block in blocks:
        if stacked:
            yield _fp8(n, k, block, "", "_scale_inv")
        else:
            yield from (_fp8(n, k, block, ".weight", each) for each in (".weight_scale_inv", ".weight_scale", ".scale"))
    if not stacked:  # The experts of DeepSeek V4, whose config says fp8.
        yield from (_mxfp4(n, k, ".weight", each) for each in (".scale", ".weight_scale_inv"))


def _modelopt(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    known = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision")
    algorithm = _option(_section(config, "quantization") or config, "quant_algo", known)
    if not stacked and "fp8" not in algorithm:
        yield _nvfp4(n, k, ".weight", ".weight_scale_2", "outer")
    if not stacked and "nvfp4" not in algorithm:
        yield from (_fp8(n, k, block, ".weight", ".weight_scale") for block in ((n, k), (1, k)))


def _compressed_tensors(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    plain = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
    known = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", *plain)
    overall = _option(config, "format", (*known, "mixed-precision"))
    _option(_section(config, "sparsity_config"), "format", ["dense"], "dense")
    if transforms := _section(config, "transform_config"):  # Rotations, which the activations would have to follow.
        _refuse("transform_config", list(_section(transforms, "config_groups")))
    if not (groups := _section(config, "config_groups")):
        _refuse("config_groups", config.get("config_groups"))
    for group in (_section(groups, name) for name in groups):
        if weights := _section(group, "weights"):
            storage = _compressed_group(_option(group, "format", known, overall), weights, n, k)
            shape = Constant(lambda stored: stored.tolist() == [n, k], f"must be {[n, k]}")
            if not stacked:
                yield storage._replace(constants={".weight_zero_point": ZEROS, ".weight_shape": shape})


def _compressed_group(format: str, weights: Config, n: int, k: int) -> Storage:
    if format == "nvfp4-pack-quantized":  # Its global scale divides.
        return _nvfp4(n, k, ".weight_packed", ".weight_global_scale", "divisor")
    if format == "mxfp4-pack-quantized":
        return _mxfp4(n, k, ".weight_packed", ".weight_scale")
    strategy = _option(weights, "strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        block = _block("block_structure", weights.get("block_structure"))
    else:
        block = (n, k) if strategy == "tensor" else _group(weights.get("group_size") if strategy == "group" else -1, k)
    if format != "pack-quantized":
        _option(weights, "num_bits", [8])
        _option(weights, "symmetric", [True], True)
        if _option(weights, "type", ("int", "float"), "int") == "float":
            return _fp8(n, k, block, ".weight", ".weight_scale")
        layout, scales = _scaled(INT8, block, n, k)
        signed = _codes((torch.int8,), n, k, read=_flip_sign_bit, write=_flip_sign_bit)
        return Storage(layout, {".weight": signed, ".weight_scale": scales})

    bits = _option(weights, "num_bits", (4, 8))
    _option(weights, "type", ["int"], "int")
    layout, scales = _scaled(INT4 if bits == 4 else INT8, block, n, k)
    fields = {".weight_packed": _codes(_WORDS, n, k * bits // 32), ".weight_scale": scales}
    if not _option(weights, "symmetric", (True, False), True):
        _option(weights, "strategy", ("channel", "group"))
        fields[".weight_zero_point"] = Field(
            "zero",
            _WORDS,
            ((n * bits // 32, scales.shapes[0][1]),),
            read=lambda words: _unpack(words.T, bits).T,
            write=lambda zero: _pack(zero.T, bits).T,
        )
    return Storage(layout, fields)


def _gptq(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    """Everything is transposed, and the first version stores each zero point less one."""
    name = "checkpoint_format" if config.get("checkpoint_format") else "format"
    less = int(_option(config, name, ("gptq", "gptq_v2"), "gptq") == "gptq")
    exceptions = _section(config, "dynamic")
    for options in config, *(config | _section(exceptions, pattern) for pattern in exceptions):
        bits = _option(options, "bits", (4, 8))
        storage = _gptq_group(n, k, bits, _group(options.get("group_size"), k), less)
        if not stacked:
            yield storage


def _gptq_group(n: int, k: int, bits: int, block: Block, less: int) -> Storage:
    def zeros(words: Tensor) -> Tensor:
        stored = _unpack(words, bits).T
        if less and bits == 8 and stored.max() == 255:
            raise ValueError("a zero point of 256 does not fit a byte")
        return stored + less

    layout, groups = Layout(INT4 if bits == 4 else INT8, *block), -(-k // block[1])
    fields = {
        ".qweight": _codes(_WORDS, k * bits // 32, n, read=torch.t, write=lambda codes: codes.view(torch.int32).T),
        ".qzeros": Field("zero", _WORDS, ((groups, n * bits // 32),), zeros, lambda zero: _pack(zero.T - less, bits)),
        ".scales": Field("scale", _FLOATS, ((groups, n),), torch.t, torch.t),
    }
    in_order = Constant(
        lambda index: torch.equal(index.long(), torch.arange(k, device=index.device) // block[1]),
        "scatters the groups (desc_act), which moefuse cannot read",
    )
    return Storage(layout, fields, {".g_idx": in_order})


def _awq(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    """Everything is transposed, and each word has four even outputs before four odd ones."""

    def read(words: Tensor) -> Tensor:
        return _unpack(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T

    def write(codes: Tensor) -> Tensor:
        return _pack(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    _option(config, "version" if config.get("version") else "format", ["gemm"], "gemm")
    _option(config, "bits", [4], 4)
    _option(config, "zero_point", [True], True)
    block = _group(config.get("group_size", 128), k)
    groups = -(-k // block[1])
    order = {"read": lambda words: pack_nibbles(read(words)), "write": lambda codes: write(unpack_nibbles(codes))}
    fields = {
        ".qweight": _codes(_WORDS, k, n // 8, **order),
        ".qzeros": Field("zero", _WORDS, ((groups, n // 8),), read, write),
        ".scales": Field("scale", _FLOATS, ((groups, n),), torch.t, torch.t),
    }
    if not stacked:
        yield Storage(Layout(INT4, *block), fields)


def _own(config: Config, n: int, k: int, stacked: int) -> Iterator[Storage]:
    """The codes keep the float stack's key and have one axis less, so that a loader without moefuse raises."""
    options = {"format": _option(config, "format", (*FORMATS, None)), "bits": _option(config, "bits", (4, 8, None))}
    size = None if config.get("group_size") is None else _size("group_size", config["group_size"])
    _option(config, "activation_bits", (8, 16), 16)
    if stacked:
        like = quantize(torch.empty(1, n, k or size or 0, device="meta"), **options, group_size=size, parts=stacked)
        fields = {f"_{part}": Field(part, (each.dtype,), (each.shape[1:],)) for part, each in like.tensors().items()}
        fields[""] = fields.pop("_codes")._replace(shapes=((like.codes.numel(),),))
        yield Storage(Layout.from_int(like.format), fields)


def _flip_sign_bit(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 128


def _unpack(words: Tensor, bits: int) -> Tensor:
    """int32 as a byte for each code, along the last axis."""
    pairs = words.flatten().view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else unpack_nibbles(pairs)


def _pack(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else pack_nibbles(codes)).flatten().view(torch.int32).view(len(codes), -1)


_SCHEMES: dict[Any, Callable[[Config, int, int, int], Iterator[Storage]]] = {
    "mxfp4": _gpt_oss,
    "fp8": _deepseek,
    "mxfp8": _deepseek,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "moefuse": _own,
}
