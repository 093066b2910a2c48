"""Tables, plots and events, rendered from the stored records of a run. Nothing here fits or predicts."""
