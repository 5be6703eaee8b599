"""Offload policies written in Python. docs/policies.md describes them."""
