"""The stock runtimes that our engines are timed beside. To save an allocation, each may return the same buffer."""
