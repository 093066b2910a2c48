# Jobs as processes on this machine, which divide its cores and take its GPUs in turn.
# The command lowers n_jobs to the number of jobs or of GPUs, if those are fewer than the cores.
defaults: [joblib, _self_]
n_jobs: -1
