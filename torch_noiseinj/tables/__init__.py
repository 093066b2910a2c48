"""Real tables: reading them, encoding them, and saving the model fitted on them."""
