"""LoRA's thin products up to rank 32, which have a kernel of their own on a GPU.

A CTA has 512 columns of an expert's rows, or of a piece of those if they are more than 384 or so.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import HALF_TYPES, experts_case, on_sorted_rows
from support_compare import assert_identical

FACTORS = ["gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b"]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("ranks", [{"gate_up": 16, "down": 8}, {"gate_up": 24, "down": 32}], ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(8, 520), (1032, 128)])
def test_slices_and_pieces(cuda, dtype, ranks, hidden, inner):
    case = experts_case(cuda, dtype, sizes=[0, 900, 1, 0, 384, 385, 17, 0], hidden=hidden, inner=inner, ranks=ranks)
    assert_identical(case.check(), case.run())


def test_a_row_does_not_depend_on_its_batch(cuda):
    case = experts_case(cuda, tokens=3000, experts=3, hidden=1096, inner=64, ranks={"gate_up": 16, "down": 32})
    few = case.map(lambda tensor: tensor[:9], "x", "expert_ids", "expert_weights")
    assert torch.equal(few.forward(), case.forward()[:9])


@pytest.mark.memcheck
def test_offsets_that_fall_make_every_gradient_nan(cuda):
    case = on_sorted_rows(experts_case(cuda, sizes=[300, 5, 40], k=1, ranks={"gate_up": 8, "down": 8}))
    outcome = case.but(offs=case["offs"].flip(0)).run(train=FACTORS)
    assert [name for name, tensor in outcome.items() if not tensor.isnan().all()] == []


@given(data=st.data())
def test_random_sizes(cuda, data):
    torch.manual_seed(0)
    width, rank = st.integers(2, 140).map(lambda chunks: 8 * chunks), st.sampled_from([8, 16, 24, 32])
    is_sorted = data.draw(st.booleans())
    case = experts_case(
        cuda,
        data.draw(st.sampled_from(HALF_TYPES)),
        sizes=[20, *data.draw(st.lists(st.integers(0, 20) | st.integers(0, 900), max_size=5))],
        k=1 if is_sorted else 3,
        hidden=data.draw(width),
        inner=16,
        ranks={"gate_up": data.draw(rank), "down": data.draw(rank)},
    )
    train = data.draw(st.lists(st.sampled_from(["x", *FACTORS]), min_size=1, unique=True))
    (on_sorted_rows(case) if is_sorted else case).check(train=train, floor=0.5)
