"""Averaging at test time: predicting from the mean features of perturbed copies of the input.

The readout is linear, so the mean of the outputs over the copies is the output of their mean features.
"""
