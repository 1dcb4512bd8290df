#!/bin/sh
# From a shell in which `python` has stencil_nb, and `mpiexec` goes with its mpi4py: sbatch job.sh heat.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:10:00

# mpiexec learns the nodes from Slurm. The ranks of a node share its cores out among their threads.
exec mpiexec -n "$SLURM_NTASKS" --bind-to none python -u "$@"
