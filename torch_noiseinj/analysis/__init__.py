"""All the statistics: from the measurements of a run or a sweep to findings, which the reports only render.

``measurements`` holds every measured value, ``rows`` averages them for each point, and ``gains`` compares two points.
``findings.analyse`` builds all the findings of a run from those, and ``sweep.analyse_sweep`` calls it for each variant.
"""
