"""The checks that a candidate must pass, their bounds, and the ledger of looks."""
