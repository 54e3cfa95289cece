"""Trains the small language model of train_lm.py, quantises its experts, and prints the loss and size of each form."""

import argparse
import copy
import statistics

import torch

import moefuse
from corpus import python_documentation
from options import parse_options
from train_lm import SETTINGS, compute_losses, make_batches, make_model, train

HELD_OUT_BATCHES = 8
FORMS = {
    "bf16": None,
    "W8A8": {"bits": 8, "activation_bits": 8},
    "W4A8": {"bits": 4, "activation_bits": 8},
    "W4A16": {"bits": 4, "group_size": 128},
}


def experts_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of training (default: %(default)s)")
    args, device = parse_options(parser, argv)

    setting, text = SETTINGS[device.type], python_documentation()
    cut = len(text) * 9 // 10
    model = make_model(setting, "moefuse", device, seed=0)
    train(model, make_batches(text[:cut], setting, args.steps, seed=0), setting.learning_rate, "training")
    model = model.to(torch.bfloat16).eval()
    held_out = make_batches(text[cut:], setting, HELD_OUT_BATCHES, seed=0)

    print(f"\n{'':<6} {'held-out loss':>14} {'experts, MB':>12}")
    for name, options in FORMS.items():
        form = copy.deepcopy(model)
        if options:
            moefuse.nn.quantize_experts(form, **options)
        with torch.no_grad():
            loss = statistics.fmean(compute_losses(form, batch)[0].item() for batch in held_out)
        print(f"{name:<6} {loss:>14.4f} {experts_bytes(form) / 1e6:>12.2f}")


if __name__ == "__main__":
    main()
