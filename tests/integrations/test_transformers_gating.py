"""The backend applies a module's own activation whatever was done to it, and fuses it only where that is certain."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F

from moefuse.integrations._gating import recognise_gating
from moefuse.nn import QuantizedExperts
from support_compare import TOLERANCE, assert_close
from support_transformers import EXPERTS, assert_all_close, results, routed_tokens, shrink, takes_path, transformers

FP32 = TOLERANCE[torch.float32]
LIMIT = 0.5


def make_experts(device, apply_gate=None, act_fn="silu", *, has_gate=True, **layout):
    """A module of a family that Transformers does not have. Its class is new, so a test may patch it."""
    from transformers.activations import ACT2FN
    from transformers.integrations.moe import use_experts_implementation

    class NewExperts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = ACT2FN[act_fn] if isinstance(act_fn, str) else act_fn
            self.limit, self.other_limit, self.alpha, self.unset = LIMIT, 2 * LIMIT, 1.3, None

        def forward(self, x, ids, weights):
            up, down = self.gate_up_proj if has_gate else self.up_proj, self.down_proj
            if self.is_transposed:
                up, down = up.mT, down.mT
            h = torch.einsum("tkoi,ti->tko", up[ids], x) + (self.gate_up_proj_bias[ids] if self.has_bias else 0)
            activated = (self._apply_gate if has_gate else self.act_fn)(h.flatten(0, 1)).unflatten(0, ids.shape)
            y = torch.einsum("tkoi,tki->tko", down[ids], activated) + (self.down_proj_bias[ids] if self.has_bias else 0)
            return (y * weights[..., None]).sum(1)

    if apply_gate:
        NewExperts._apply_gate = apply_gate
    use_experts_implementation(NewExperts, has_gate=has_gate, **layout)
    return shrink(NewExperts(transformers.PreTrainedConfig()), device)


def assert_follows(experts, path, device):
    inputs = routed_tokens(device)
    want = results(experts, "eager", *inputs)
    with takes_path(path):
        results(experts, "moefuse", *inputs)  # A second call must not warn again.
        got = results(experts, "moefuse", *inputs)
    assert_all_close(got, want, FP32)


# Gatings that moe_experts has.


def clamped(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def interleaved(self, h):
    return F.gelu(h[..., 0::2], approximate="tanh") * h[..., 1::2]


def oai_without_clamp(self, h):
    gate, up = h.chunk(2, -1)
    return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))


def in_fp32(self, h):
    gate, up = h.chunk(2, dim=-1)
    return (self.act_fn(gate.float()) * up.float()).to(gate.dtype)


def clamp_after_if_set(self, h):
    gate, up = h.chunk(2, dim=-1)
    gate = self.act_fn(gate)
    if self.unset is not None:
        gate = gate.clamp(max=self.unset)
    return gate * up


# Gatings that come close.


def through_bf16(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.to(torch.bfloat16).float()) * up


def clamp_after(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def clamp_gate_only(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up


def clamp_both_ways(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(-self.limit, self.limit)) * up.clamp(-self.limit, self.limit)


def two_limits(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.other_limit, self.other_limit)


def global_limit(self, h):
    gate, up = h.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)


def clamp_far_away(self, h):
    gate, up = h.chunk(2, dim=-1)
    return (self.act_fn(gate) * up).clamp(max=1e30)


def clamp_in_place(self, h):
    gate, up = h.chunk(2, dim=-1)
    h.data.clamp_(max=self.limit)
    return self.act_fn(gate) * up


def up_first(self, h):
    up, gate = h.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def oai_plus_two(self, h):
    gate, up = h.chunk(2, -1)
    return (up + 2) * (gate * torch.sigmoid(gate * self.alpha))


def oai_sigmoid_of_up(self, h):
    gate, up = h.chunk(2, -1)
    return (up + 1) * (gate * torch.sigmoid(up * self.alpha))


def branches(self, h):
    gate, up = h.chunk(2, dim=-1)
    if not self.unset:
        return F.relu(gate) * up
    return F.silu(gate) * up


def catches(self, h):
    gate, up = h.chunk(2, dim=-1)
    try:
        return gate.tanh() * up
    except:  # noqa: E722
        return F.silu(gate) * up


def drops_a_result(self, h):
    gate, up = h.chunk(2, dim=-1)
    self.act_fn(h)
    return F.silu(gate) * up


@pytest.mark.parametrize("apply_gate", [clamped, interleaved, oai_without_clamp, in_fp32, clamp_after_if_set])
def test_new_family_with_a_known_gating_is_fused(device, apply_gate):
    assert_follows(make_experts(device, apply_gate), "fused", device)


@pytest.mark.parametrize(
    "apply_gate",
    [
        *(clamp_after, clamp_gate_only, clamp_both_ways, two_limits, global_limit, clamp_far_away, clamp_in_place),
        *(up_first, oai_plus_two, oai_sigmoid_of_up, branches, catches, drops_a_result, through_bf16),
    ],
)
def test_near_miss_runs_its_own_gating(device, apply_gate):
    assert_follows(make_experts(device, apply_gate), "unfused", device)


@pytest.mark.parametrize("has_gate", [True, False], ids=["gated", "ungated"])
@pytest.mark.parametrize("name", transformers.activations.ACT2CLS)
def test_every_activation_of_transformers(device, name, has_gate):
    fused = name in ("silu", "swish", "gelu", "relu", "gelu_pytorch_tanh") or (name == "relu2" and not has_gate)
    experts = make_experts(device, act_fn=name, has_gate=has_gate).float()
    assert_follows(experts, "fused" if fused else "unfused", device)


class ScaledSiLU(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x) * 2


class ScaledCall(torch.nn.SiLU):
    def __call__(self, x):
        return super().__call__(x) * 2


@pytest.mark.parametrize(
    ("act_fn", "path"),
    [
        (F.silu, "fused"),
        (F.gelu, "fused"),
        (F.relu, "fused"),
        (torch.nn.GELU(), "fused"),
        (torch.nn.GELU("tanh"), "fused"),
        (functools.partial(F.gelu, approximate="tanh"), "fused"),
        (functools.partial(F.leaky_relu, negative_slope=0.3), "unfused"),
        (functools.wraps(F.silu)(lambda x: x.tanh()), "unfused"),
        (ScaledSiLU(), "unfused"),
        (ScaledCall(), "unfused"),
    ],
)
def test_other_callables(device, act_fn, path):
    assert_follows(make_experts(device, act_fn=act_fn), path, device)


def replace_code(experts):
    type(experts)._apply_gate.__code__ = clamp_after.__code__


CHANGES = {
    "limit": (lambda m: setattr(m, "limit", 0.25), "fused"),
    "act_fn": (lambda m: setattr(m, "act_fn", torch.nn.ReLU()), "fused"),
    "form of gelu": (lambda m: setattr(m.act_fn, "approximate", "tanh"), "fused"),
    "class's gate, known": (lambda m: setattr(type(m), "_apply_gate", interleaved), "fused"),
    "class's gate": (lambda m: setattr(type(m), "_apply_gate", clamp_after), "unfused"),
    "gate's code": (replace_code, "unfused"),
    "instance's gate": (lambda m: setattr(m, "_apply_gate", types.MethodType(up_first, m)), "unfused"),
    "another's gate": (lambda m: setattr(m, "_apply_gate", make_experts("cpu", clamped)._apply_gate), "unfused"),
    "subclass": (lambda m: setattr(m, "__class__", type("Sub", (type(m),), {"_apply_gate": up_first})), "unfused"),
    "tensor limit": (lambda m: setattr(m, "limit", m.down_proj.new_tensor(0.25)), "unfused"),
    "act_fn's forward": (lambda m: setattr(m.act_fn, "forward", torch.tanh), "unfused"),
    "act_fn's class": (lambda m: setattr(type(m.act_fn), "forward", lambda self, x: F.silu(x) * 2), "unfused"),
    "hook": (lambda m: m.act_fn.register_forward_hook(lambda _, x, y: y * 2), "unfused"),
    "pre-hook": (lambda m: m.act_fn.register_forward_pre_hook(lambda _, x: x[0] * 2), "unfused"),
    "backward hook": (lambda m: m.act_fn.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)), "unfused"),
    "backward pre-hook": (lambda m: m.act_fn.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)), "unfused"),
}


def patchable_experts(device):
    own_gate = types.FunctionType(clamped.__code__, clamped.__globals__)
    return make_experts(device, own_gate, type("OwnGELU", (torch.nn.GELU,), {})())


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_the_first_call_is_followed(device, name):
    change, path = CHANGES[name]
    experts = patchable_experts(device)
    assert_follows(experts, "fused", device)
    change(experts)
    assert_follows(experts, path, device)


@pytest.mark.filterwarnings("ignore:moefuse cannot be certain")
def test_a_branch_on_none_is_followed(device):
    torch.compiler.reset()
    experts, inputs = make_experts(device, clamp_after_if_set), routed_tokens(device)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    for experts.unset, path in (None, "fused"), (LIMIT, "unfused"), (None, "fused"):
        assert_follows(experts, path, device)
        assert_all_close(results(experts, "moefuse", *inputs, compiled), results(experts, "eager", *inputs), FP32)


@pytest.mark.parametrize("path", ["fused", "unfused"])
def test_a_norm_after_the_experts_is_applied_or_refused(device, path):
    experts, (x, ids, weights) = make_experts(device), routed_tokens(device)
    if path == "unfused":
        experts.act_fn = torch.nn.Mish()

    def norm(rows, expert_ids):
        return F.rms_norm(rows, rows.shape[-1:]) * torch.arange(1, EXPERTS + 1, device=device)[expert_ids, None] + 1

    def slot_by_slot(x, ids, weights):
        ones = torch.ones_like(weights[:, :1])
        return sum(weights[:, j, None] * norm(experts(x, ids[:, j, None], ones), ids[:, j]) for j in (0, 1))

    want = results(experts, "eager", x, ids, weights, slot_by_slot)
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, norm
    ids[:, 2:] = EXPERTS
    with takes_path(path):
        assert_all_close(results(experts, "moefuse", x, ids, weights), want, FP32)
    with pytest.raises(ValueError, match="normalises"):
        QuantizedExperts.from_float(experts, 8)


def test_global_hook_is_followed(device):
    experts = make_experts(device)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 2 if m is experts.act_fn else y):
        assert_follows(experts, "unfused", device)
    assert_follows(experts, "fused", device)


def test_recognition_calls_nothing_of_the_module():
    experts = make_experts("cpu", act_fn=lambda x: pytest.fail("act_fn was called"))
    assert recognise_gating(experts) is None


@pytest.mark.filterwarnings("ignore:moefuse cannot be certain")
class TestBothPaths:
    @pytest.fixture(params=[None, up_first], ids=["fused", "unfused"])
    def experts(self, request, device):
        return make_experts(device, request.param, has_bias=True, is_transposed=True)

    def test_skipped_slots_may_hold_nan(self, experts, device):
        x, ids, weights = routed_tokens(device)
        skipped = torch.rand(ids.shape, device=device) < 0.3
        skipped[0] = True
        want = results(experts, "eager", x, ids, weights, lambda x, i, w: experts(x, i, w.masked_fill(skipped, 0)))

        sentinels = torch.tensor([EXPERTS, -1, 2**40], device=device).expand_as(ids)
        with torch.no_grad():
            x[0], weights[skipped] = torch.nan, torch.nan
        got = results(experts, "moefuse", x, sentinels.where(skipped, ids), weights)
        assert_all_close(got, want, FP32)
        assert not any(zeros.any() for zeros in (got["out"][0], got["x"][0], got["weights"][skipped]))

    def test_no_tokens(self, experts, device):
        got = results(experts, "moefuse", *routed_tokens(device, tokens=0))
        assert got["out"].shape == got["x"].shape
        assert not any(value.any() for value in got.values())

    def test_same_bits_again(self, experts, device):
        x, ids, weights = routed_tokens(device, tokens=1000)
        first, second = (results(experts, "moefuse", x, ids.int(), weights) for _ in range(2))
        assert all(first[name].any() and torch.equal(first[name], second[name]) for name in first)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_autocast_returns_the_input_type(self, experts, device, dtype):
        inputs = routed_tokens(device)
        want = results(experts, "eager", *inputs)
        got = results(experts, "moefuse", *inputs, torch.autocast(device, dtype)(experts.forward))
        assert {value.dtype for value in got.values()} == {torch.float32}
        assert_all_close(got, want, TOLERANCE[dtype])

    def test_routing_weights_are_not_narrowed(self, experts, device):
        """One expert twice, with weights that cancel in bf16 but not in fp32."""
        x, ids, _ = routed_tokens(device)
        x, ids = x.bfloat16(), ids[:, :1].expand(-1, 2)
        experts.bfloat16().config._experts_implementation = "moefuse"
        pair = torch.tensor([1 + 2**-9 + 2**-10, -1], device=device).expand(ids.shape)
        got = experts(x, ids, pair).float()
        want = experts(x, ids[:, :1], pair.sum(1, keepdim=True)).float()
        # Rounding each weighted row to bf16 is allowed, so the difference is right on average only.
        assert 0.8 < (got * want).sum() / want.square().sum() < 1.2

    def test_input_of_another_type_than_the_weights(self, experts, device):
        inputs = routed_tokens(device)
        want = results(experts, "eager", *inputs)
        got = results(experts.bfloat16(), "moefuse", *inputs)
        assert got["out"].dtype == torch.float32
        assert_all_close(got, want, TOLERANCE[torch.bfloat16])

    def test_mismatched_routing_is_refused(self, experts, device):
        x, ids, weights = routed_tokens(device)
        with pytest.raises((ValueError, RuntimeError), match="expert_weights"):
            results(experts, "moefuse", x, ids, weights[:, :1])

    def test_compiles_whole(self, experts, device):
        torch.compiler.reset()
        compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens, stance in (70, "default"), (19, "fail_on_recompile"):
            inputs = routed_tokens(device, tokens)
            with torch.compiler.set_stance(stance):
                got = results(experts, "moefuse", *inputs, compiled)
            assert_all_close(got, results(experts, "eager", *inputs), FP32)

    def test_host_never_waits(self, experts, device):
        if device != "cuda":
            pytest.skip("needs a GPU")
        experts.bfloat16().config._experts_implementation = "moefuse"
        x, ids, weights = routed_tokens(device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            experts(x, ids, weights).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert x.grad.any()


@pytest.mark.filterwarnings("ignore:moefuse cannot be certain")
@pytest.mark.parametrize("name", [name for name in CHANGES if "hook" not in name])  # torch.compile ignores new hooks.
def test_compiled_module_follows_a_change(name):
    torch.compiler.reset()
    experts, inputs = patchable_experts("cpu"), routed_tokens("cpu")
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    results(experts, "moefuse", *inputs, compiled)
    CHANGES[name][0](experts)
    got = results(experts, "moefuse", *inputs, compiled)
    assert_close(got["out"], results(experts, "eager", *inputs)["out"], FP32)
