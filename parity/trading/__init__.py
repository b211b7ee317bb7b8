"""From outputs to positions, PnL and labels."""
