"""Comparisons that say where a result is off."""

import re

import pytest
import torch

# Relative error of a result that went through a few roundings in each type.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3, torch.float32: 1e-5, torch.float64: 1e-12}

# One element may be this many tolerances off: far out in the tail of rounding noise, far below a wrong value.
OUTLIER = 12


def assert_close(got, want, tolerance, name="result", *, floor=0.0):
    """Holds `got` to a relative error of `tolerance` as a whole, and lets no single element stray far.

    `floor` is the least magnitude that errors are measured against. It is for results of so few elements that all
    of them may cancel to nearly zero.
    """
    assert got.shape == want.shape, f"{name} has shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    if want.numel() == 0:
        return
    want = torch.atleast_1d(want.detach()).double()
    got = torch.atleast_1d(got.detach()).to(want.device).double()
    assert want.isfinite().all(), f"the expected {name} is not finite at {locate(~want.isfinite())}"
    assert got.isfinite().all(), f"{name} is not finite at {locate(~got.isfinite())}"

    error, energy = (got - want).abs(), want.square()
    typical = (energy.sum() / want.count_nonzero().clamp(min=1)).sqrt().clamp(min=floor)
    stray = error > OUTLIER * tolerance * (want.abs() + energy.mean(-1, keepdim=True).sqrt() + typical)
    assert not stray.any(), f"{name} is wrong at {locate(stray)}; {first_difference(got, want, stray)}"

    distance, size = error.norm().item(), max(want.norm().item(), floor * want.numel() ** 0.5)
    assert distance <= tolerance * size, (
        f"{name} has relative error {distance / size:.2e}, above {tolerance:.2e}; "
        f"it is largest at {locate(error > error.max() / 2)}"
    )


def assert_identical(got, want):
    """Holds two dictionaries of tensors to exactly the same values, none of them NaN."""
    assert got.keys() == want.keys()
    faults = [
        f"{name} differs at {locate(got[name] != want[name])}; "
        f"{first_difference(got[name], want[name], got[name] != want[name])}"
        for name in want
        if not torch.equal(got[name], want[name])
    ]
    assert not faults, "\n".join(faults)


def assert_zero(got, where, name="result"):
    stray = (got != 0) & where.to(got.device)
    assert not stray.any(), f"{name} should be exactly zero at {locate(stray)}"


def raises_naming(*words):
    """Expects one of the errors that wrong arguments get, with each of `words` in its message."""
    pattern = "(?s)" + "".join(rf"(?=.*\b{re.escape(word)}\b)" for word in words)
    return pytest.raises((ValueError, TypeError, RuntimeError), match=pattern)


def locate(mask):
    """Says where `mask` is true, as ranges along each axis: the shape of a fault points to its cause."""
    mask = torch.atleast_1d(mask).cpu()
    labels = [f"axis {axis}" for axis in range(mask.dim() - 2)] + ["rows", "columns"][-mask.dim() :]
    axes = [
        f"{label} [{_ranges(mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1))}]"
        for axis, label in enumerate(labels)
    ]
    return f"{int(mask.sum())} elements of {tuple(mask.shape)}: {'; '.join(axes)}"


def first_difference(got, want, mask):
    index = tuple(int(i) for i in torch.unravel_index(mask.flatten().byte().argmax().cpu(), mask.shape))
    return f"{list(index)} is {got[index].item():.6g}, expected {want[index].item():.6g}"


def _ranges(flags, most=12):
    edge = torch.zeros(1, dtype=torch.int8)
    runs = flags.to(torch.int8).diff(prepend=edge, append=edge).nonzero().view(-1, 2).tolist()
    text = ", ".join(f"{start}" if end == start + 1 else f"{start}-{end - 1}" for start, end in runs[:most])
    return text + (f" and {len(runs) - most} more runs up to {runs[-1][1] - 1}" if len(runs) > most else "")
