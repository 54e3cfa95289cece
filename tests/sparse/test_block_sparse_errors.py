"""Wrong arguments to the block-sparse products are named, and wrong tables do no harm."""

import pytest
import torch

import moefuse
from moefuse import BlockSparseLayout
from support_compare import raises_naming
from support_sparse import BLOCK_SIZES, RAGGED, random_mask, sparse_case, time_steps, with_tables

WRONG_PRODUCTS = {
    "narrow x": ("x", lambda x: x[:, :-16], "64"),
    "x without axes": ("x", lambda x: x[0, 0], "64"),
    "integer x": ("x", lambda x: x.int(), "int32"),
    "x as a list": ("x", lambda x: x.tolist(), "list"),
    "too many samples": ("x", lambda x: x[:1].expand(2**31, -1), "limit"),
    "too few blocks": ("w", lambda w: w[1:], "shape"),
    "smaller blocks": ("w", lambda w: w[:, :8, :8], "shape"),
    "w of another type": ("w", lambda w: w.half(), "float16"),
    "short gate": ("gate", lambda gate: gate[1:], "blocks"),
    "gate with more axes": ("gate", lambda gate: gate[:, None], "blocks"),
    "narrow gate": ("gate", lambda gate: gate.bfloat16(), "float32"),
    "gate as a list": ("gate", lambda gate: gate.tolist(), "list"),
    "short bias": ("bias", lambda bias: bias[1:], "80"),
    "bias of another type": ("bias", lambda bias: bias.float(), "float32"),
    "a mask as layout": ("layout", lambda layout: layout.mask, "BlockSparseLayout"),
    "a middle axis": ("feature_axis", lambda _: 1, "1"),
}


@pytest.mark.parametrize(("name", "spoil", "word"), WRONG_PRODUCTS.values(), ids=WRONG_PRODUCTS)
def test_a_wrong_argument_of_the_product_is_named(device, name, spoil, word):
    case = sparse_case(device)
    with raises_naming(name, word):
        case.but(**{name: spoil(case[name])}).forward()


def test_features_on_the_first_axis_need_a_matrix(device):
    for where in device, "meta":
        with raises_naming("x", "64"):
            sparse_case(where, axis=0).map(lambda x: x.unsqueeze(2), "x").forward()


WRONG_SUMS = {
    "fewer grads": (lambda a: {"grads": a["grads"][:1]}, ["grads", "2", "1"]),
    "a narrow step": (lambda a: {"xs": [a["xs"][0], a["xs"][1][:, 16:]]}, ["xs", "1", "64"]),
    "unequal samples": (lambda a: {"grads": a["grads"][::-1]}, ["grads", "0", "shape"]),
    "mixed types": (lambda a: {"xs": [a["xs"][0], a["xs"][1].float()]}, ["xs", "1", "float32"]),
    "no tensor": (lambda a: {"xs": [a["xs"][0], None]}, ["xs", "1", "NoneType"]),
    "no list": (lambda a: {"grads": iter(a["grads"])}, ["grads", "list"]),
    "no steps": (lambda a: {"xs": [], "grads": [], "out": None, "beta": 0}, ["xs", "empty"]),
    "beta without out": (lambda a: {"out": None}, ["beta", "out"]),
    "short gate": (lambda a: {"gate": a["out"].new_ones(3)}, ["gate", "blocks"]),
    "short out": (lambda a: {"out": a["out"][1:]}, ["out", "shape"]),
    "out of another type": (lambda a: {"out": a["out"].half()}, ["out", "float16"]),
    "expanded out": (lambda a: {"out": a["out"][:1].expand_as(a["out"])}, ["out", "expanded"]),
    "out over gate": (lambda a: {"gate": a["out"][:, 0, 0]}, ["out", "gate"]),
    "out with a gradient": (lambda a: {"out": a["out"].detach().requires_grad_()}, ["out", "gradient"]),
}


@pytest.mark.parametrize(("spoil", "words"), WRONG_SUMS.values(), ids=WRONG_SUMS)
def test_a_wrong_argument_of_the_weight_gradient_is_named_and_out_is_kept(device, spoil, words):
    layout = BlockSparseLayout(RAGGED, 16)
    xs, grads = time_steps(layout, [5, 9], device=device, dtype=torch.bfloat16)
    out = torch.ones(layout.w_shape, device=device)
    arguments = {"xs": xs, "grads": grads, "layout": layout, "beta": 2.0, "out": out}
    with raises_naming(*words):
        moefuse.block_sparse_weight_grad(**arguments | spoil(arguments))
    assert (out == 1).all()


WRONG_TABLES = {
    "short tables": ("tables", lambda tables: tables[:-4], ["tables", "shape"]),
    "wide tables": ("tables", lambda tables: tables.long(), ["tables", "int32"]),
    "three sizes": ("sizes", lambda sizes: sizes[:3], ["sizes"]),
    "another block size": ("sizes", lambda sizes: (*sizes[:3], 12), ["block_size", "12"]),
    "no block size": ("sizes", lambda sizes: (*sizes[:3], 0), ["block_size", "0"]),
    "negative features": ("sizes", lambda sizes: (-64, *sizes[1:]), ["features", "64"]),
    "too many features": ("sizes", lambda sizes: (64, 2**40, *sizes[2:]), ["features", "limit"]),
    "negative blocks": ("sizes", lambda sizes: (64, 80, -1, 16), ["blocks"]),
    "too many blocks": ("sizes", lambda sizes: (2**24, 2**24, 2**32 + 8, 16), ["blocks", "limit"]),
}


@pytest.mark.parametrize(("name", "spoil", "words"), WRONG_TABLES.values(), ids=WRONG_TABLES)
def test_tables_must_fit_their_sizes(device, name, spoil, words):
    arguments = with_tables(sparse_case(device).arguments)
    with raises_naming(*words):
        torch.ops.moefuse.block_sparse_matmul(**arguments | {name: spoil(arguments[name])})


def damaged(tables):
    for value in -1, 2**31 - 1, -(2**31):
        yield torch.full_like(tables, value)
    yield torch.randint_like(tables, -3, 12)
    for values in torch.randint_like(tables, -(2**31), 2**31 - 1), tables + 1:
        yield torch.where(torch.rand(tables.shape, device=tables.device) < 0.3, values, tables)


@pytest.mark.memcheck
@pytest.mark.parametrize("size", BLOCK_SIZES)
@pytest.mark.parametrize(
    ("dtype", "samples"), [(torch.bfloat16, 9), (torch.bfloat16, 136), (torch.float32, 9)], ids=str
)
def test_damaged_tables_raise_on_the_cpu_and_leave_the_gpu_usable(device, dtype, samples, size):
    case = sparse_case(device, dtype, size=size, samples=samples)
    arguments = with_tables(case.arguments)
    for tables in damaged(arguments["tables"]):
        spoiled = case.but(tables=tables, sizes=arguments["sizes"])
        del spoiled.arguments["layout"]
        if device == "cuda":
            spoiled.run(torch.ops.moefuse.block_sparse_matmul)
            continue
        with raises_naming("tables", "damaged"):
            spoiled.forward(torch.ops.moefuse.block_sparse_matmul)
        with raises_naming("tables", "damaged"):
            torch.ops.moefuse.block_sparse_weight_grad([case["x"]], [case.grad], tables, arguments["sizes"])
    case.check()


def test_no_single_wrong_word_changes_a_result_on_the_cpu():
    case = sparse_case("cpu", size=8, mask=random_mask(4, 5, 0.5), samples=2)
    arguments, want, refused = with_tables(case.arguments), case.forward(), 0
    for index in range(len(arguments["tables"])):
        for change in -1, 1, 2**30:
            tables = arguments["tables"].clone()
            tables[index] += change
            try:
                assert torch.equal(torch.ops.moefuse.block_sparse_matmul(**arguments | {"tables": tables}), want)
            except ValueError as error:
                refused += "tables are damaged" in str(error)
    assert refused >= 3 * 6 * case["layout"].blocks
