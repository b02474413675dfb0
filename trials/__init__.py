"""Trials of the whole library at its limits, at scale and over time. They need Linux."""
