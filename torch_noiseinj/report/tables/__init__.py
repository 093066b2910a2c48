"""Tables: the lines of the CSV files, their data frames, and the results for LaTeX and Markdown."""
