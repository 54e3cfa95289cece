"""Random calls of the float layer, over its forms and options."""

import torch
from hypothesis import strategies as st

from support import GATED, experts_case, on_sorted_rows, with_up_apart

ALIGNED_WIDTHS = st.integers(1, 24).map(lambda n: 8 * n)


def draw_form(data, device, dtypes, activations, widths):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    activation, is_sorted = data.draw(st.sampled_from(activations)), data.draw(st.booleans())
    case = experts_case(
        device,
        data.draw(st.sampled_from(dtypes)),
        sizes=[40, *data.draw(st.lists(st.integers(0, 3) | st.integers(0, 200), max_size=4))],
        hidden=data.draw(widths),
        inner=data.draw(widths),
        k=1 if is_sorted else data.draw(st.integers(1, 3)),
        extras=data.draw(st.booleans()),
        ranks=data.draw(st.sampled_from([None, {"gate_up": 8, "down": 16}, {"down": 3}])),
        scale_inputs=data.draw(st.booleans()),
        activation=activation,
    )
    if is_sorted:
        case = on_sorted_rows(case, weighted=data.draw(st.booleans()))
    if activation in GATED:
        case = data.draw(st.sampled_from([case, case.but(interleaved=True), with_up_apart(case)]))
    return case
