"""What every operator shares: its name in graphs, the custom op, autograd, autocast and DTensor."""
