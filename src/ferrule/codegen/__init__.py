"""Operators generated from scalar functions."""
