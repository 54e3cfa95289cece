"""Writes fixtures/makers.pt: small matrices as each format's maker stores them, with the values that it decodes.

Those packages are heavy and pin other versions of torch, so the tests read this file. It was made with
compressed-tensors 0.21, nvidia-modelopt 0.49, bitsandbytes 0.51, gpt-oss 0.0.9, auto-gptq 0.7.1 and autoawq 0.2.7.
"""

import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gpt_oss.torch.weights import Checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

SHAPES = [(32, 64), (64, 32)]


def one_file_of(package, path):
    """These packages import much that no longer exists."""
    spec = importlib.util.spec_from_file_location(package, Path(importlib.util.find_spec(package).origin).parent / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def compressed(format, w, **weights):
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    rows, columns = weights.get("block_structure") or (1, weights.get("group_size", w.shape[1]))
    rows = len(w) if weights["strategy"] == "tensor" else rows
    low, high = (sign * torch.max_pool2d(sign * w[None], (rows, columns), ceil_mode=True)[0] for sign in (-1, 1))
    state = {"weight": w}
    if weights["strategy"] == "tensor_group":
        state["weight_global_scale"] = generate_gparam(w.min(), w.max())
    scale, zero = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    state |= {"weight_scale": scale[0] if weights["strategy"] == "tensor" else scale}
    state |= {} if arguments.symmetric else {"weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    config |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    return config, tensors, compressor.decompress(tensors, scheme)["weight"]


def modelopt_nvfp4(w):
    packed, scale, whole = NVFP4QTensor.quantize(w, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
    value = packed.dequantize(torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors | {"input_scale": torch.tensor(0.01)}, value


def modelopt_fp8(w):
    packed, scale = FP8QTensor.quantize(w)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale}
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, tensors, packed.dequantize(torch.float32, scale=scale)


def gpt_oss(w):
    blocks = torch.randint(256, (len(w), w.shape[1] // 32, 16), dtype=torch.uint8)
    tensors = {"blocks": blocks, "scales": torch.randint(120, 124, blocks.shape[:2], dtype=torch.uint8)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        value = Checkpoint(folder, torch.device("cpu"))._get_mxfp4_tensor("blocks", "scales")
    return {"quant_method": "mxfp4"}, tensors, value


def words(*shape):
    return torch.randint(256, (*shape, 4), dtype=torch.uint8).view(torch.int32)[..., 0]


def gptq(bits, w):
    n, k = w.shape
    layer = one_file_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda_old.py").QuantLinear(bits, 16, k, n, False)
    layer.qweight, layer.scales = words(*layer.qweight.shape), ((torch.rand(k // 16, n) + 1) / 2 ** (bits + 2)).half()
    # A stored 15 or 255 is left out: this package's own decoders disagree on it.
    layer.qzeros = words(*layer.qzeros.shape) & ~0x01010101 & ~0x10101010
    config = {"quant_method": "gptq", "bits": bits, "group_size": 16, "desc_act": False, "sym": False}
    return config, layer.state_dict(), layer(torch.eye(k).half()).T


def awq(w):
    n, k = w.shape
    tensors = {"qweight": words(k, n // 8), "qzeros": words(k // 16, n // 8)}
    tensors["scales"] = ((torch.rand(k // 16, n) + 1) / 64).half()
    value = one_file_of("awq", "utils/packing_utils.py").dequantize_gemm(*tensors.values(), 4, 16).T
    return {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}, tensors, value


def nf4(w):
    codes, state = quantize_4bit(w, blocksize=64, quant_type="nf4")
    return {}, {"original": w}, dequantize_4bit(codes, state)


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8, FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
POWERS = {"strategy": "group", "group_size": 32}
MAKERS = {
    "ct_int4": partial(compressed, "pack-quantized", **INT4),
    "ct_int4_zero": partial(compressed, "pack-quantized", **INT4, symmetric=False),
    "ct_int8_zero": partial(compressed, "pack-quantized", **INT8, symmetric=False),
    "ct_int8": partial(compressed, "int-quantized", **INT8),
    "ct_fp8_channel": partial(compressed, "float-quantized", **FP8, strategy="channel"),
    "ct_fp8_tensor": partial(compressed, "float-quantized", **FP8, strategy="tensor"),
    "ct_fp8_block": partial(compressed, "float-quantized", **FP8, strategy="block", block_structure=[24, 16]),
    "ct_mxfp8": partial(compressed, "mxfp8-quantized", **FP8, **POWERS, scale_dtype="torch.uint8"),
    "ct_mxfp4": partial(compressed, "mxfp4-pack-quantized", **FP4, **POWERS, scale_dtype="torch.uint8"),
    "ct_nvfp4": partial(
        compressed, "nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16, scale_dtype="float8_e4m3fn"
    ),
    "modelopt_nvfp4": modelopt_nvfp4,
    "modelopt_fp8": modelopt_fp8,
    "gpt_oss": gpt_oss,
    "gptq4": partial(gptq, 4),
    "gptq8": partial(gptq, 8),
    "awq": awq,
    "nf4": nf4,
}


def make(maker, shape):
    config, tensors, value = maker(torch.randn(shape) / 8)
    plain = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
    return {"config": config, "tensors": plain, "value": value.detach().contiguous().clone()}


if __name__ == "__main__":
    torch.manual_seed(0)
    vectors = {name: {shape: make(maker, shape) for shape in SHAPES} for name, maker in MAKERS.items()}
    torch.save(vectors, Path(__file__).parents[1] / "fixtures" / "makers.pt")
