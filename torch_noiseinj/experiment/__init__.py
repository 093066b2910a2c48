"""Runs: settings → plan → trials and predictions → stored records. docs/architecture.md draws the flow."""
