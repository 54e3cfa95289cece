"""A long run beside other work, and how cost grows with the number of tokens."""

import resource
from collections import deque

import pytest
import torch

from moefuse import lora, nn
from support import experts_case
from support_compare import assert_identical
from support_fp8 import require_fp8

HIDDEN, MOST_TOKENS = 128, 2048
CYCLE = 250  # steps, after which the token counts repeat


class BusyStream:
    """Keeps another stream at work on cuBLAS's kernels and on ours, which then compete for multiprocessors."""

    def __init__(self):
        self.stream, self.graph, self.pending = torch.cuda.Stream(), torch.cuda.CUDAGraph(), deque()
        self.matrix = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
        self.case = experts_case("cuda", tokens=4000, hidden=256, inner=256, k=4)
        self.work()
        with torch.cuda.graph(self.graph):
            for _ in range(8):
                self.work()

    def work(self):
        return self.matrix @ self.matrix, self.case.forward()

    def top_up(self):
        while self.pending and self.pending[0].query():
            self.pending.popleft()
        with torch.cuda.stream(self.stream):
            while len(self.pending) < 3:
                self.graph.replay()
                self.pending.append(self.stream.record_event())


def make_layer(device, precision=None, format=None):
    """With a format, the experts are quantised, and adapters train in their place."""
    torch.manual_seed(0)
    layer = nn.MoE(HIDDEN, 64, 16, 4, bias=True, bias_rate=1e-3, renormalize=True, precision=precision, device=device)
    if format is not None:
        nn.quantize_experts(layer, format=format)
        lora.add_adapters(layer, 16)
    return layer


def train(device, steps, each_step=lambda step: None):
    """Teaches a layer to reverse its input. Returns its state and the losses."""
    layer = make_layer(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=5.0)
    data = torch.randn(2 * MOST_TOKENS, HIDDEN, device=device)
    counts = (MOST_TOKENS ** torch.rand(CYCLE)).int().tolist()
    losses = torch.zeros(steps, device=device)
    for step in range(steps):
        each_step(step)
        x = data[step % MOST_TOKENS :][: counts[step % CYCLE]].requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            loss = (layer(x) - x.detach().flip(1)).square().sum() / (MOST_TOKENS * HIDDEN)
        (loss + 1e-3 * layer.router.balance_loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        layer.router.update_bias()
        losses[step] = loss.detach()
    return layer.state_dict() | {"losses": losses}


def test_a_short_run_repeats():
    assert_identical(train("cpu", 10), train("cpu", 10))


def test_a_long_run_keeps_its_memory_and_repeats(cuda):
    busy, memory = BusyStream(), []

    def each_step(step):
        busy.top_up()
        if step % CYCLE == 0:
            host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host_bytes))

    first = train(cuda, 5000, each_step)
    (*early, early_host), (*late, late_host) = memory[4], memory[-1]
    assert late == early
    assert late_host - early_host < 4 << 20
    assert first["losses"][-CYCLE:].sum() < 0.5 * first["losses"][:CYCLE].sum()
    assert_identical(train(cuda, 5000), first)  # Alone this time, so that every kernel's timing differs.


def train_at_one_size(device, steps, options, each_step=lambda: None):
    """The same lesson on 512 tokens a step. On a GPU all steps but the first replay a graph, which spares the host."""
    layer = make_layer(device, **options)
    optimizer = torch.optim.SGD([each for each in layer.parameters() if each.requires_grad], lr=5.0)
    data, rows = torch.randn(4099, HIDDEN, device=device), torch.arange(512, device=device)
    losses, count = torch.zeros(steps, device=device), torch.zeros(1, dtype=torch.long, device=device)

    def step():
        x = data[(512 * count + rows) % len(data)].requires_grad_()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = (layer(x) - x.detach().flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.index_copy_(0, count, loss.detach()[None])
        count.add_(1)

    step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for _ in range(steps - 1):
        each_step()
        (graph.replay if device == "cuda" else step)()
    return dict(layer.named_parameters()) | {"losses": losses}


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"format": "mxfp4"}], ids=["fp8", "quantised_lora"])
def test_a_long_run_in_few_bits_repeats(cuda, force, options):
    if "precision" in options:
        require_fp8(cuda)
        force(fp8_wgrad=1)
    first = train_at_one_size(cuda, 5000, options, BusyStream().top_up)
    assert first["losses"][-CYCLE:].sum() < 0.9 * first["losses"][:CYCLE].sum()
    assert_identical(train_at_one_size(cuda, 5000, options), first)


@pytest.mark.alone
def test_time_and_memory_are_linear_in_the_tokens(cuda):
    layer = nn.MoE(2048, 768, 128, 8, device=cuda, dtype=torch.bfloat16)

    def cost(tokens):
        x = torch.randn(tokens, 2048, device=cuda, dtype=torch.bfloat16, requires_grad=True)
        times = []
        for _ in range(4):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            begin.record()
            torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
            end.record()
            end.synchronize()
            times.append(begin.elapsed_time(end))
        return min(times), torch.cuda.max_memory_allocated() - before

    costs = {factor: cost(16384 * factor) for factor in (1, 2, 5, 10)}
    for factor, (time, memory) in costs.items():
        print(f"{16384 * factor} tokens: {time:.1f} ms, {memory >> 20} MiB")
        # A card throttles on power in the longer steps.
        assert time <= 1.25 * factor * costs[1][0] and memory <= 1.01 * factor * costs[1][1], costs
