"""A run's folder: which one it is, whether a command fits it, and keeping its records and files safe."""
