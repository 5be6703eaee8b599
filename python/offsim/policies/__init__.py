"""Offload policies written in Python. docs/python-policies.md is the guide."""
