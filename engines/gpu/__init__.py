"""The GPU targets."""
