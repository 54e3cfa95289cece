"""Fine-tunes a MoE checkpoint with LoRA on attention and experts, while the experts stay quantised."""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import moefuse
from corpus import python_documentation
from moefuse.integrations.transformers import quantization_config
from options import parse_options


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory or a hub name, such as openai/gpt-oss-20b")
    parser.add_argument("--format", help="for a float checkpoint: mxfp4, nvfp4, nf4 or fp8_block")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's documentation)")
    parser.add_argument("--output", type=Path, default="adapters", help="a new directory (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="(default: %(default)s)")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a step (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=8, help="(default: %(default)s)")
    args, device = parse_options(parser, argv)
    if args.output.exists():
        parser.error(f"{args.output} exists already: choose another --output")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else python_documentation().decode(errors="replace")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    if not 1 < args.length <= len(tokens):
        parser.error(f"--length must be from 2 to the text's {len(tokens)} tokens, but is {args.length}")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]

    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        quantization_config=quantization_config(args.format),
        dtype=torch.bfloat16,
        device_map="auto" if device.type == "cuda" else None,
    )
    stacks = [name for name, weights in model.named_parameters() if isinstance(weights, moefuse.PackedWeights)]
    config = peft.LoraConfig(r=args.rank, target_modules=["o_proj"], target_parameters=stacks, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    model.print_trainable_parameters()

    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        gradient_checkpointing=True,
        logging_steps=10,
        use_cpu=device.type == "cpu",
    )
    Trainer(model, settings, train_dataset=rows).train()
    model.save_pretrained(args.output)
    print(f"The adapters are in {args.output}")


if __name__ == "__main__":
    main()
