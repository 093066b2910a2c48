"""Ridge regression by sums over the rows and a matrix factorisation."""
