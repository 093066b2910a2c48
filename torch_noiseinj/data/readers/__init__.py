"""Readers: from a file or a folder to cells, arrays or pixels. What the contents mean is decided elsewhere."""
