"""All the statistics: from the measurements of a run or a sweep to findings, which the reports only render.

``rows`` averages the ``measurements`` of each point and says which points are comparable. ``contrasts`` compares two of
them. ``findings.analyse`` builds everything else from those, and takes a run as a sweep of one job.
"""
