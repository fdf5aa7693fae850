# One Slurm job for each run. A job that is pre-empted or runs out of time saves and is queued again.
# Needs the extra `slurm`. Add hydra.launcher.partition=NAME and the like.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 240
max_num_timeout: 20
