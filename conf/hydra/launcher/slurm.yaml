# One GPU for each job. A job that runs out of time is queued again, and resumes from its stored trials.
defaults: [submitit_slurm, _self_]
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 60
max_num_timeout: 20
