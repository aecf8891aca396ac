"""The queue over Slurm: its runner chooses the kind of node and the limit, and calls sbatch."""
