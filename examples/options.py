"""The command-line options that the training examples share."""

import argparse

import torch


def parse_options(parser: argparse.ArgumentParser, argv: list[str] | None) -> tuple[argparse.Namespace, torch.device]:
    """Adds `--device` to a parser that has `--steps`, and checks both."""
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    args = parser.parse_args(argv)
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda was given, but PyTorch sees no GPU")
    if args.steps < 2:
        parser.error(f"--steps must be at least 2, but is {args.steps}")
    return args, device
