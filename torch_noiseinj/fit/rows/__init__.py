"""The rows on which every fit trains: in chunks, in random batches, or for infinitely many copies as moments."""
