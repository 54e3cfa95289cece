"""Which ranks hold copies of a module, as far as PyTorch's data-parallel wrappers tell."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.nn.parallel import DistributedDataParallel

from moefuse.formats import PackedWeights

_wrappers: WeakKeyDictionary[torch.nn.Module, ref[torch.nn.Module]] = WeakKeyDictionary()


def _note_wrapper(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """DDP and the first FSDP leave no mark that leads from a module to them, so they are noted as they take it in."""
    is_wrapper = name == "_fsdp_wrapped_module" or (name == "module" and isinstance(parent, DistributedDataParallel))
    if is_wrapper and child is not None:
        _wrappers.update(dict.fromkeys(child.modules(), ref(parent)))
        if isinstance(parent, DistributedDataParallel):  # It would flatten packed weights to broadcast them.
            parameters = child.named_parameters(remove_duplicate=False)
            parent.parameters_to_ignore.update(key for key, each in parameters if isinstance(each, PackedWeights))


torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def replica_groups(module: torch.nn.Module) -> Iterator[Any]:
    """The process groups over which, one after another, the gradients of the module's parameters are reduced."""
    if module in _wrappers and (wrapper := _wrappers[module]()) is not None:
        yield wrapper.process_group
        if (between_nodes := vars(wrapper).get("_inter_node_pg")) is not None:
            yield between_nodes
    elif getattr(module, "_is_fsdp_managed_module", False):
        from moefuse.distributed._fsdp import mesh_that_shards

        if (mesh := mesh_that_shards(module)) is not None:
            yield from mesh.get_all_groups()
