"""The activations that the layer fuses."""

#: Each activation's name, and whether it is gated. csrc/ops/layer/layer.cpp has the same order.
ACTIVATIONS = dict.fromkeys(("swiglu", "geglu", "geglu_tanh", "reglu", "swiglu_oai"), True) | dict.fromkeys(
    ("silu", "gelu", "relu", "relu2", "gelu_tanh"), False
)

_numbers = {name: number for number, name in enumerate(ACTIVATIONS)}


def number_of(activation: object) -> int:
    """What the operators take in place of the name."""
    if not isinstance(activation, str) or activation not in _numbers:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, but is {activation!r}")
    return _numbers[activation]


def add_custom(name: str, gated: bool) -> int:
    """The name ends in a digest, which gives it the same number in every process."""
    ACTIVATIONS[name] = gated
    _numbers[name] = 1 << 60 | int(name[-12:], 16)
    return _numbers[name]


def is_gated(number: int) -> bool:
    return next(ACTIVATIONS[name] for name, each in _numbers.items() if each == number)
