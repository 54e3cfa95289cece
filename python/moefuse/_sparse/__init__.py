"""Gated block-sparse products. No MoE path uses them."""
