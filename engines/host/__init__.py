"""Whether this host can build each target, and if not, what to install."""
