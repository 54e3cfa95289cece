"""Every experts class of the installed Transformers, found by reading its sources, in its default configuration."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from support_compare import TOLERANCE
from support_transformers import EXPERTS, assert_all_close, results, routed_tokens, shrink, takes_path, transformers

MODELS = Path(transformers.__file__).parent / "models"
DECORATED_CLASS = re.compile(r"^@use_experts_implementation.*?^class (\w+)", re.MULTILINE | re.DOTALL)
SOURCES = {path: path.read_text(encoding="utf-8") for path in sorted(MODELS.glob("*/modeling_*.py"))}
CLASSES = [
    pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)
    for path, source in SOURCES.items()
    if "@use_experts_implementation" in source
    for name in DECORATED_CLASS.findall(source)
]

# They have soft caps in their activation.
UNFUSED = {"Inkling2Experts", "Inkling2LoopExperts"}


def default_experts(module_name, class_name):
    """Builds the class on the meta device, from the closest-named configuration of its family that suits it."""
    experts_class = getattr(importlib.import_module(module_name), class_name)
    configuration = importlib.import_module(module_name.replace(".modeling_", ".configuration_"))
    config_classes = [
        value
        for value in vars(configuration).values()
        if isinstance(value, type)
        and issubclass(value, transformers.PreTrainedConfig)
        and value.__module__ == configuration.__name__
    ]
    config_classes.sort(
        key=lambda config_class: not class_name.startswith(config_class.__name__.removesuffix("Config"))
    )
    takes_layer = "layer_idx" in inspect.signature(experts_class.__init__).parameters
    failures = []
    for config_class in config_classes:
        try:
            config = config_class()
            # A few families leave the number of experts open, or list their widths by modality.
            for name, value in vars(config).items():
                if name.endswith(("_experts", "intermediate_size")) and not isinstance(value, int):
                    vars(config)[name] = EXPERTS
            with torch.device("meta"):
                return experts_class(config, **{"layer_idx": 0} if takes_layer else {})
        except Exception as error:
            failures.append(f"{config_class.__name__}: {error!r}")
    pytest.fail(f"no configuration builds {class_name}: {failures}")


def test_discovery_finds_the_families():
    assert len({case.values[0] for case in CLASSES}) >= 54


@pytest.mark.parametrize(("module_name", "class_name"), CLASSES)
def test_family_is_fused_and_matches_its_eager_forward(device, module_name, class_name):
    # h is large enough for the families' clamps, at 7 and 10, to bite.
    experts = shrink(default_experts(module_name, class_name), device, scale=6.0)
    inputs = routed_tokens(device)
    want = results(experts, "eager", *inputs)
    with takes_path("unfused" if class_name in UNFUSED else "fused"):
        got = results(experts, "moefuse", *inputs)
    assert_all_close(got, want, TOLERANCE[torch.float32])
