"""The findings of ``analysis`` as text, tables, figures and TensorBoard's events. Nothing here computes a statistic.

``render.render`` makes the report of a run or of a sweep.
"""
