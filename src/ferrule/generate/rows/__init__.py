"""Reductions and scans. Both see their operands as rows: the chosen axes run along a row, and the others count rows."""
