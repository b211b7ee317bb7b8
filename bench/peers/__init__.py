"""The stock runtimes that our engines are timed beside."""
