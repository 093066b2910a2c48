"""Tables, plots and events, all rebuilt from the stored records of a run."""
