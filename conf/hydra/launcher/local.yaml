# submitit without Slurm, to try a sweep before sending it to a cluster. All jobs start at once.
# They see no GPU unless hydra.launcher.gpus_per_node is set.
defaults: [submitit_local, _self_]
timeout_min: 1440
