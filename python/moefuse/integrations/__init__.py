"""moefuse inside other libraries. None of them is imported until its integration is used."""

from moefuse.integrations import peft, transformers

__all__ = ["peft", "transformers"]
