"""The guides' code samples, which check their own results. A page's samples run in order, as one script."""

import re
import warnings
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[1] / "docs"

#: Each guide, with the optional packages that it uses.
GUIDES = {
    "transformers.md": ["transformers"],
    "lora.md": ["transformers", "peft"],
    "torchtitan.md": [],
    "megablocks.md": [],
    "expert-loop.md": [],
}


@pytest.mark.parametrize("guide", GUIDES)
def test_the_samples_run(guide, tmp_path, monkeypatch):
    for package in GUIDES[guide]:
        pytest.importorskip(package)
    page = (DOCS / guide).read_text(encoding="utf-8")
    samples = list(re.finditer(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    assert samples

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moefuse cannot be certain")
        for sample in samples:
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * page.count("\n", 0, sample.start(1)) + sample[1], DOCS / guide, "exec"), names)

    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    gradients = [p.grad for module in modules for p in module.parameters() if p.dim() > 1 and p.grad is not None]
    assert any(gradient.any() for gradient in gradients), "the guide trains nothing"
