"""All the statistics: from the measurements of a run or a sweep to findings, which the reports only render."""
