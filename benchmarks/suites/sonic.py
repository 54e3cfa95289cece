"""The layer against SonicMoE, each on its default layout: gate and up in halves for moefuse, alternating for SonicMoE.

The contender `interleaved` is moefuse on SonicMoE's layout.
"""

from dataclasses import replace

import torch

from ..contest import Entry
from ..suite import Options, Record
from ..training import Training
from ..workload import Layer
from .layer import SUITE as LAYER_SUITE
from .layer import against_bmm


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    def training(interleaved: bool) -> Training:
        torch.manual_seed(0)  # The same routing for both.
        return Training(replace(layer, interleaved=interleaved), options.device)

    halves, alternating = training(False), training(True)

    def enter(name: str) -> Entry:
        return halves.enter(name) if name == "moefuse" else alternating.enter(name if name == "sonic" else "moefuse")

    return against_bmm(halves, enter, options)


SUITE = replace(
    LAYER_SUITE,
    summary="The experts layer, forward plus backward, against SonicMoE",
    contenders=("bmm", "moefuse", "interleaved", "sonic"),
    measure=measure,
    prepare=None,
)
