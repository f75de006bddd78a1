"""Autotuning: search spaces, buckets, policies, timing, private copies of the arguments, and verification."""
