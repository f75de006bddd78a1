"""Reductions and scans. Both view operands as rows: the chosen axes run along a row, and the others index rows."""
