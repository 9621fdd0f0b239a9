"""Running a job's stages in order: in this process, under Ray, under Slurm or on Kubernetes."""
