"""The benchmarks at toy sizes, through the code that measures the real ones."""

import importlib
import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch

QUICK = ["--toy", "--device", "cpu", "--rounds", "2", "--window", "1", "--workers", "0"]


@pytest.fixture
def module(monkeypatch):
    """Imports a module of the benchmarks, which are not installed with the package."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def run(module, tmp_path):
    """Runs a suite, and returns the exit status and the saved records by case and contender."""

    def run(suite, *options):
        status = module("cli").main([suite, *QUICK, "--out", str(tmp_path), *options])
        document = json.loads(max(tmp_path.glob(f"{suite}-*.json")).read_text())
        return status, {result["case"]: result["contenders"] for result in document["results"]}

    return run


@pytest.mark.parametrize(
    ("suite", "cases"),
    [("layer", 1), ("sonic", 1), ("sweep", 4), ("products", 6), ("decode", 3), ("router", 6), ("softmax", 2)],
)
def test_every_contender_is_right_and_timed(run, suite, cases):
    status, results = run(suite)
    assert status == 0
    assert len(results) == cases
    for records in results.values():
        assert 0 < records["moefuse"]["error"] < 1e-2
        assert records["moefuse"]["speed"] > 0
        for name, record in records.items():
            assert record.get("ms", 0) > 0 or (name in ("transformers", "liger", "sonic") and record["skipped"])


@pytest.mark.parametrize("suite", ["fp8", "fp8_rows"])
def test_the_fp8_suites(run, suite):
    status, results = run(suite)
    assert status == 0
    for records in results.values():
        assert 0 < records["bf16"]["error"] < 1e-2 < records["fp8"]["error"] == records["fp8-cached"]["error"] < 0.1
        assert all(record.get("speed", 0) > 0 or record["skipped"] == "needs a GPU" for record in records.values())


def test_the_layer_on_padded_groups_is_right(module):
    training = module("training").Training(module("workload").TOY, torch.device("cpu"))

    def product(rows, weights, ends):
        assert not (ends % 16).any() and ends[-1] == len(rows)
        return torch.nn.functional.grouped_mm(rows, weights, offs=ends)

    entry = training.entry(lambda: module("scaled").moe_experts(product, **training.inputs.tensors()), torch.bfloat16)
    assert 0 < entry.figures["error"] < 1e-2


def test_every_form_is_right_and_timed(run):
    status, results = run("forms")
    assert status == 0 and len(results["toy"]) == 5
    assert all(
        record["speed"] > 0 and (name == "bmm" or record["error"] > 0) for name, record in results["toy"].items()
    )


def test_the_host_is_timed_against_a_linear_map(run):
    status, results = run("host")
    assert status == 0 and list(results) == ["backward", "grad"]
    for records in results.values():
        assert len(records) == 5 and records["linear"]["ratio"] == 1
        assert all(
            record["ratio"] == pytest.approx(record["us"] / records["linear"]["us"]) for record in records.values()
        )


def test_the_exchange_is_right_on_the_stand_in_link(run):
    status, results = run("exchange")
    assert status == 0
    for name, record in results["toy"].items():
        assert 0 < record["error"] < (0.1 if "fp8" in name else 2e-2) and record["ms"] > 0
    assert results["toy"]["fp8"]["link_ms"] < results["toy"]["fp8-wide-x"]["link_ms"]
    assert results["toy"]["moefuse"]["link_ms"] == pytest.approx(results["toy"]["one-part"]["link_ms"])
    assert "hidden" in results["toy"]["moefuse"]


@pytest.mark.parametrize("suite", ["lora", "model"])
def test_the_suites_on_transformers_modules(run, suite):
    pytest.importorskip("peft")
    status, results = run(suite)
    assert status == 0
    for record in results["toy"].values():
        assert 0 < record["error"] < 2e-2
        assert record["speed"] > 0


def test_every_format_is_right_and_timed(run):
    status, results = run("quantized")
    assert status == 0
    for records in results.values():
        assert all(0 < record["error"] < 2e-2 and record["time"] > 0 for record in records.values())


def test_a_failing_contender_is_reported_and_the_rest_go_on(module, run, monkeypatch):
    def broken(layer, inputs):
        raise RuntimeError("out of luck")

    monkeypatch.setitem(module("layers").LAYERS, "moefuse", broken)
    status, results = run("sweep", "--cases", "sk*")
    assert status == 1
    assert list(results) == ["skewed", "skipping"]
    for records in results.values():
        assert records["moefuse"]["failed"] == "RuntimeError: out of luck"
        assert records["compiled"]["ms"] > 0


@pytest.mark.parametrize("factor", [0, 1.05, float("nan")])
def test_a_wrong_result_fails_the_run_and_stays_out_of_the_report(module, run, monkeypatch, tmp_path, capsys, factor):
    layers = module("layers")

    def scaled(layer, inputs):
        return lambda: layers.moefuse_layer(layer, inputs)() * factor

    monkeypatch.setitem(layers.LAYERS, "moefuse", scaled)
    status, results = run("layer", "--contenders", "bmm", "moefuse")
    assert status == 1
    assert "d_gate_up" in results["toy"]["moefuse"]["wrong"]

    capsys.readouterr()
    module("report").main([str(tmp_path)])
    report = capsys.readouterr().out
    assert "| ms | bmm |\n" in report
    assert "- moefuse, wrong: out is" in report


def test_runs_are_kept_apart_and_reported_with_a_chart(module, run, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    runs = [run("layer", "--contenders", "bmm", "moefuse")[1]["toy"] for _ in range(2)]
    capsys.readouterr()
    assert module("report").main([str(tmp_path), "--chart", str(tmp_path / "chart.svg")]) == 0
    report = capsys.readouterr().out
    for records in runs:
        assert f"| toy | 1.000 | {records['moefuse']['speed']:.3f} |" in report
    assert "moefuse" in (tmp_path / "chart.svg").read_text()


def test_one_chart_has_bf16_and_fp8_beside_the_peers(module):
    pytest.importorskip("matplotlib")

    def document(suite, device="H100", **speeds):
        contenders = {name: {"speed": speed} for name, speed in {"bmm": 1, **speeds}.items()}
        return {"suite": suite, "device": device, "results": [{"case": "toy", "contenders": contenders}]}

    layer, fp8 = document("layer", moefuse=0.9, compiled=0.7), document("fp8", bf16=0.8, fp8=1.2, deepgemm=1.5)
    _, speeds = module("chart").chosen([fp8, layer, document("router", moefuse=9)])
    assert speeds == {"moefuse bf16": {"toy": 0.9}, "compiled": {"toy": 0.7}, "moefuse FP8": {"toy": 1.2}}
    with pytest.raises(ValueError, match="H100 and H200"):
        module("chart").chosen([layer, document("fp8", "H200", fp8=1.2)])


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--cases", "tiny"], "'tiny' is none of toy"), (["--contenders", "x"], "bmm"), (["--rounds", "0"], "positive")],
)
def test_a_wrong_option_is_named(run, capsys, options, message):
    with pytest.raises(SystemExit):
        run("layer", *options)
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_overlapping_kernels_are_charged_from_end_to_end(module):
    step = [(0, 10, "void ns::up<ns::Tile<(int)8>>(ns::Params)"), (1, 40, "down"), (20, 35, "beside")]
    spans = [(start + 42 * index, end + 42 * index, name) for index in range(3) for start, end, name in step]
    assert module("probes").attribute(spans, 3) == [
        {"name": "up<Tile<(int)8>>", "us": 12},
        {"name": "down", "us": 30},
        {"name": "beside", "us": 0},
    ]


def test_the_uneven_routings_are_as_described(module):
    workload = module("workload")
    torch.manual_seed(0)

    def shares(routing):
        ids, _ = workload.route(workload.Layer(4096, 8, 8, 64, 8, routing), torch.device("cpu"))
        return ids.flatten().bincount(minlength=65) / ids.numel()

    skewed = shares("skewed")
    assert skewed[0] == pytest.approx(0.3, abs=0.01)
    assert (skewed[:64] == 0).sum() == 16
    assert shares("skipping")[64] == pytest.approx(0.75, abs=0.05)


def test_memory_and_kernels_are_measured_on_the_gpu(run, cuda):
    status, results = run("layer", "--device", cuda, "--contenders", "moefuse")
    record = results["toy"]["moefuse"]
    assert status == 0
    assert record["kept_over_h"] >= 1
    assert record["peak_mb"] > record["kept_mb"]
    assert sum(kernel["us"] for kernel in record["kernels"]) > 0


def test_the_addmm_suite(run):
    status, results = run("addmm")
    assert status == 0
    assert list(results) == ["toy/down", "toy/d_gate_up"]
    for records in results.values():
        assert records["moefuse"]["error"] < records["composed"]["error"] < 1e-2
        assert records["moefuse"]["speed"] > 0


def test_the_sparse_suite(run):
    status, results = run("sparse")
    assert status == 0
    assert list(results["gated/16"]) == ["moefuse", "open", "pruned", "dense"]
    assert results["few/32"]["bsr"]["skipped"]
    for case, records in results.items():
        assert 0 < records["moefuse"]["error"] < 1e-2
        assert records["moefuse"]["break_even" if case.startswith("even") else "speed"] > 0


def test_the_break_even_density_lies_between_the_nearest_two(module):
    break_even = module("suites.sparse").break_even
    assert break_even({0.02: 0.9, 0.1: 5, 0.2: 2, 0.6: 0.4, 1: 0.1}) == pytest.approx(0.3)
    assert break_even({0.5: 3, 1: 1.1}) == 1


def test_every_mode_of_the_finalising_product_is_right_and_timed(run):
    status, results = run("finalize")
    assert status == 0
    assert len(results) == 7
    assert all(records["moefuse"]["speed"] > 0 and records["moefuse"]["share"] > 0 for records in results.values())
    assert results["w8a8/24"]["_int_mm"]["ms"] > 0


@pytest.mark.parametrize(("case", "package"), [("torchtitan", "torchtitan"), ("megatron", "megatron.core")])
def test_the_trainers_suite(run, case, package):
    pytest.importorskip(package)
    status, results = run("trainers", "--cases", case)
    assert status == 0
    for records in results.values():
        assert 0 < records["moefuse"]["error"] < 2e-2 < records["moefuse-fp8"]["error"] < 0.1
        assert records["stock"]["error"] < 2e-2 and records["moefuse"]["speed"] > 0


def test_no_contender_always_follows_the_same_one(module, monkeypatch):
    contest, turns, names = module("contest"), [], tuple("abcd")
    monkeypatch.setattr(contest, "calls_per_window", lambda *_: 1)
    monkeypatch.setattr(contest, "turn_ms", lambda step, *_: turns.append(step()) or 1.0)
    options = module("suite").Options(torch.device("cpu"), names, (), rounds=5, window_ms=1, workers=0)
    contest.contest(lambda name: contest.Entry(lambda: name), options)
    assert sorted(turns) == sorted(5 * names)
    assert all(len({before for before, after in pairwise(turns) if after == name}) > 1 for name in names)
