"""What the tests of the Transformers backend share. Importing it skips them where Transformers is missing."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from moefuse.integrations import _backend
from moefuse.integrations.transformers import register
from support_compare import assert_close

transformers = pytest.importorskip("transformers")
register()

EXPERTS, HIDDEN, INTERMEDIATE, TOKENS, TOP_K = 5, 48, 32, 70, 3


def shrink(module, device, scale=1.0):
    """Gives an experts module of any size, even on the meta device, small parameters. h is about `scale` large."""
    module.num_experts = EXPERTS
    up = ("gate_up_proj", 2 * INTERMEDIATE) if module.has_gate else ("up_proj", INTERMEDIATE)
    for name, outputs, inputs, size in (*up, HIDDEN, scale), ("down_proj", HIDDEN, INTERMEDIATE, 1.0):
        shape = (inputs, outputs) if module.is_transposed else (outputs, inputs)
        setattr(module, name, torch.nn.Parameter(torch.randn(EXPERTS, *shape) * size / inputs**0.5))
        if module.has_bias:
            setattr(module, name + "_bias", torch.nn.Parameter(torch.randn(EXPERTS, outputs)))
    if norm := getattr(module, "post_expert_norm", None):
        norm.weight = torch.nn.Parameter(torch.randn((EXPERTS, HIDDEN)[-norm.weight.dim() :]))
    return module.to(device)


def routed_tokens(device, tokens=TOKENS):
    """(x, ids, weights) for a module that `shrink` made."""
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device=device, requires_grad=True), ids, weights.requires_grad_()


def results(module, implementation, x, ids, weights, call=None):
    """The output of the module, or of `call` in its place, and every gradient, by name."""
    module.config._experts_implementation = implementation
    out = (module if call is None else call)(x, ids, weights)
    leaves = {"x": x, "weights": weights} | dict(module.named_parameters())
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return {"out": out} | dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True))


def assert_all_close(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        assert want[name].any(), f"the expected {name} is all zeros, which tests nothing"
        assert_close(got[name], want[name], tolerance, name)


@contextmanager
def takes_path(path):
    """Fails unless the code inside uses the backend's "fused" or "unfused" path alone, and is warned of the latter."""
    _backend._warn_once.cache_clear()
    with (
        mock.patch.object(_backend, "moe_experts", wraps=_backend.moe_experts) as fused,
        mock.patch.object(_backend, "unfused_experts", wraps=_backend.unfused_experts) as unfused,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield
    assert (fused.called, unfused.called) == (path == "fused", path == "unfused")
    assert sum("moefuse cannot" in str(warning.message) for warning in caught) == (path == "unfused")
