# Jobs as processes on this machine; joblib divides the cores among them.
defaults: [joblib, _self_]
n_jobs: -1
