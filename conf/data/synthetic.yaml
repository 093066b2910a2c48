name: synthetic
