"""Plumbing that knows nothing about learning: devices, threads, files, random streams and checks of arguments."""
