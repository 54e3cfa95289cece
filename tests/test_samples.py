"""The manual's code. A page's samples run in order, as one script; those that need ranks or a build are left out."""

import warnings

import pytest
import torch

import manual
import moefuse
from support import experts_case

OPTIONAL_PACKAGES = {"transformers", "peft", "trl", "torchtitan", "megatron"}
ELSEWHERE = {"docs/deepep.md", "docs/deepspeed.md", "docs/distributed.md", "docs/install.md"}


def readme_setting():
    """The tensors that it speaks of, and small models in folders that have the names of those that it downloads."""
    import starts

    starts.write_checkpoints()
    return experts_case("cpu").arguments


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.samples(page) and page not in ELSEWHERE])
def test_the_samples_run(page, tmp_path, monkeypatch):
    samples = manual.samples(page)
    for package in OPTIONAL_PACKAGES & {name.split(".")[0] for sample in samples for name in sample.co_names}:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "__main__"} | (readme_setting() if page == "README.md" else {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moefuse cannot")
        for sample in samples:
            exec(sample, names)

    if any("backward" in sample.co_names for sample in samples):
        modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
        tensors = [*filter(torch.is_tensor, names.values()), *(p for module in modules for p in module.parameters())]
        gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        assert any(gradient.dim() > 1 and gradient.any() for gradient in gradients), "the page trains nothing"


def test_the_models_of_the_readmes_three_starts_learn():
    pytest.importorskip("peft")
    pytest.importorskip("starts").main()


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.signatures(page)])
def test_the_signatures_are_the_real_ones(page):
    for name, documented in manual.signatures(page):
        home = next(module for module in (moefuse, moefuse.nn, moefuse.quant) if hasattr(module, name))
        assert documented == manual.bare_signature(getattr(home, name)), name


@pytest.mark.parametrize("page", manual.PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in manual.links(page):
        assert path.exists() and (not anchor or anchor in manual.anchors(path)), f"{path}#{anchor}"
