"""The layer's other forms: gates and up values apart, weights on the inputs, and rows that came sorted."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse._layer.activations import ACTIVATIONS, number_of
from moefuse._layer.arguments import LEAVES, ForwardOnly, Kept, Layer
from support import (
    FLOAT_TYPES,
    GATED,
    HALF_TYPES,
    LAYOUTS,
    UNGATED,
    experts_case,
    on_sorted_rows,
    reordered,
    with_up_apart,
)
from support_compare import assert_close
from support_forms import ALIGNED_WIDTHS, draw_form

RANKS = {"gate_up": 8, "down": 16}
SIZES = [3, 0, 150, 71]


def test_python_names_the_operators_arguments_rightly():
    def names(operator):
        return tuple(argument.name for argument in operator.default._schema.arguments)

    assert names(torch.ops.moefuse._experts) == Layer._fields + ForwardOnly._fields
    wanted = tuple(f"for_{name}" for name in LEAVES)
    assert names(torch.ops.moefuse._experts_backward) == (*Layer._fields, "grad", *Kept._fields, *wanted)
    assert [number_of(name) for name in GATED + UNGATED] == list(range(len(GATED + UNGATED)))
    assert [ACTIVATIONS[name] for name in GATED + UNGATED] == [True] * len(GATED) + [False] * len(UNGATED)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(72, 40), (136, 200), (21, 13)])
def test_up_apart(device, dtype, hidden, inner):
    with_up_apart(
        experts_case(device, dtype, sizes=SIZES, hidden=hidden, inner=inner, extras=True, ranks=RANKS)
    ).check()


@pytest.mark.parametrize("swapped", [["gate_up", "up"], ["up"], ["gate_up"]], ids="+".join)
@pytest.mark.parametrize("portable", [False, True])
def test_up_apart_in_other_storage_orders(device, choose, swapped, portable):
    choose(portable=portable)
    with_up_apart(experts_case(device, sizes=SIZES, inner=136, ranks=RANKS)).map(reordered, *swapped).check()


@pytest.mark.parametrize("train", [["gate_up"], ["up"], ["x"]], ids="+".join)
def test_each_half_trains_alone(device, train):
    with_up_apart(experts_case(device)).check(train=train)


def test_halves_of_one_parameter_add_to_their_parts_of_its_main_grad(device):
    case = experts_case(device)
    both = torch.nn.Parameter(case["gate_up"].unflatten(1, (2, -1)).clone())
    both.main_grad, both.grad_added_to_main_grad = torch.ones_like(both, dtype=torch.float32), False
    case.but(gate_up=both[:, 0], up=both[:, 1], accumulate_into_main_grad=True).forward().backward(case.grad)
    assert_close(both.main_grad.flatten(1, 2) - 1, case.exact()["gate_up"], case.tolerance)
    assert both.grad_added_to_main_grad and not both.grad.to_dense().any()


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("train", [None, ["expert_weights"], ["gate_up_lora_a"], ["down_lora_b"]], ids=str)
def test_scale_inputs(device, dtype, train):
    experts_case(device, dtype, sizes=SIZES, k=3, extras=True, ranks=RANKS, scale_inputs=True).check(train=train)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(("weighted", "scale_inputs"), [(False, False), (False, True), (True, False), (True, True)])
def test_sorted_rows(device, dtype, weighted, scale_inputs):
    case = experts_case(device, dtype, sizes=SIZES, k=1, extras=True, ranks=RANKS, scale_inputs=scale_inputs)
    on_sorted_rows(case, weighted=weighted).check()


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"scale_inputs": True}, {"precision": "fp8"}], ids=str)
def test_rows_past_the_last_group_may_hold_anything(device, dtype, options):
    case = on_sorted_rows(
        experts_case(device, dtype, sizes=SIZES, k=1, hidden=80, inner=48, extras=True, ranks=RANKS, **options)
    )
    case = case.but(offs=case["offs"].clamp(max=200))
    clean = case.run()
    for name in "x", "row_weights", "grad":
        case[name][200:] = torch.nan
    for name, got in case.run().items():
        assert torch.equal(got, clean[name]), name
    assert not any(clean[name][200:].any() for name in ("result", "x", "row_weights"))


def test_sorted_rows_as_an_operator_and_compiled(device):
    case = with_up_apart(on_sorted_rows(experts_case(device, sizes=SIZES, k=1)))
    case.check(torch.ops.moefuse.grouped_experts)
    case.check(torch.compile(moefuse.grouped_experts, fullgraph=True, backend="aot_eager"))


@given(data=st.data())
def test_random_combinations(device, data):
    case = draw_form(data, device, FLOAT_TYPES, GATED + UNGATED, ALIGNED_WIDTHS | st.integers(5, 70))
    layout = data.draw(st.sampled_from([name for name in LAYOUTS if "expanded" not in name]))
    # A kink's slope flips where h is rounded across it.
    kinked = case["activation"] in ("relu", "reglu") and case["x"].dtype != torch.float32
    case.map(LAYOUTS[layout], data.draw(st.sampled_from(case.tensors))).check(
        tolerance=0.2 if kinked else 1.5 * case.tolerance
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "silu"}, "up needs a gated activation"),
        ({"interleaved": True}, "interleaved must be False"),
        (
            {"up": torch.zeros(5, 8, 72, dtype=torch.bfloat16)},
            r"up must have shape \[E, I, H\], like the gates, that is",
        ),
        ({"precision": "int8"}, "precision must be None or 'fp8'"),
    ],
)
def test_forms_that_do_not_go_together(change, message):
    with pytest.raises(ValueError, match=message):
        with_up_apart(experts_case("cpu")).but(**change).forward()
