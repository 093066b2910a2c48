"""What joins the fits and the theory, and the outside models that a run is compared with."""
