"""Grouped GEMMs on their own, with their epilogues."""
