"""Training the features together with the readout.

``perturbations`` draws fresh copies, ``learners`` holds the weights of the candidates, ``descent`` runs Adam on them,
and ``trainer`` chooses among them on a validation part.
"""
