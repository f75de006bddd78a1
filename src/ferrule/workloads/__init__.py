"""Workloads: recording a program's launches, and warming up or tuning from the record. Also the profiler."""
