"""moefuse as an experts backend of Hugging Face Transformers."""

import importlib.util

__all__ = ["register"]


def register() -> None:
    """Make `experts_implementation="moefuse"` valid for Transformers' MoE models. A second call changes nothing."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError("moefuse's backend needs Transformers: pip install 'transformers>=5.17'") from error

    # Imported this late because it loads PyTorch's compiler, which would slow down `import moefuse`.
    from moefuse.integrations import _checkpoints, _families
    from moefuse.integrations._backend import experts_forward

    ExpertsInterface.register("moefuse", experts_forward)
    _checkpoints.install()
    _families.install()
    if importlib.util.find_spec("peft") is not None:
        from moefuse.integrations import _peft_hooks

        _peft_hooks.install()
