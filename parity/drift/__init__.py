"""Whether new rows are like those that a release was built on."""
