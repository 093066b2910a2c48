"""What TensorBoard shows, and the event files that hold it."""
