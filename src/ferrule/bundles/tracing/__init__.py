"""Runs Python's side of a launch on symbols, down every branch, and leaves a program that C++ can follow."""
