"""The columns of a table: what each one is, and how it becomes numbers."""
