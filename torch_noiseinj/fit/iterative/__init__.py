"""The solvers that take steps: L-BFGS and SGD. They work for any convex loss, and for sparse inputs."""
