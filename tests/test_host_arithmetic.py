"""Arithmetic that the kernels share with the host, checked exhaustively without a GPU."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

SOURCE = """
#include "common/product.h"
#include "common/tiling.h"
using namespace moefuse;

extern "C" void place_tiles(int height, int width, TilePlace* places) {
  for (int i = 0; i < height * width; ++i) places[i] = place_tile(i, height, width);
}

extern "C" int order_halves(int count, int* stored) {
  const Columns columns = {count, true};
  for (int i = 0; i < columns.computed(); ++i) stored[i] = columns.stored(i);
  return columns.computed();
}

extern "C" void convert(int count, void* from, DType from_type, void* to, DType to_type) {
  for (int i = 0; i < count; ++i) Floats{to, to_type}.set(i, Floats{from, from_type}.get<float>(i));
}
"""
TYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "arithmetic.so"
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{Path(__file__).parents[1] / 'csrc'}", "-xc++", "-"]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    subprocess.run([*compiler, *flags, "-o", library], input=SOURCE, text=True, check=True)
    loaded = ctypes.CDLL(str(library))
    return lambda name, *arguments: getattr(loaded, name)(
        *(ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments)
    )


@pytest.mark.parametrize("width", [1, 2, 7])
def test_every_tile_comes_once_and_pairs_share_a_column(call, width):
    for height in range(1, 300):
        places = torch.empty(height * width, 2, dtype=torch.int32)
        call("place_tiles", height, width, places)
        assert sorted(places.tolist()) == [[row, column] for row in range(height) for column in range(width)]
        columns = places[: len(places) // 2 * 2, 1].view(-1, 2)
        assert (columns[:, 0] != columns[:, 1]).sum() == (width // 2 if height % 2 else 0)


@pytest.mark.parametrize("units", [1, 8, 64, 72, 200])
def test_each_gate_meets_its_up_value(call, units):
    stored = torch.empty(2 * units + 128, dtype=torch.int32)
    gates, ups = stored[: call("order_halves", 2 * units, stored)].view(-1, 2, 64).transpose(0, 1).flatten(1)
    assert gates[:units].tolist() == list(range(units))
    assert ups[:units].tolist() == list(range(units, 2 * units))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_match_pytorch(call, dtype):
    def assert_converts(values, to):
        got = torch.empty_like(values, dtype=to)
        call("convert", len(values), values, TYPE_CODES[values.dtype], got, TYPE_CODES[to])
        torch.testing.assert_close(got, values.to(to), rtol=0, atol=0, equal_nan=True)

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_converts(every, torch.float32)
    ties = torch.cat([(every[1:].float() + every[:-1].float()) / 2, torch.tensor([65520.0, 1e-40, 3.4e38])])
    for values in (every.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)):
        assert_converts(values, dtype)
