"""What a run's folder holds, and whether a command continues, grows or contradicts it."""
