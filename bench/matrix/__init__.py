"""The benchmark matrix: untrained models of each family and size."""
