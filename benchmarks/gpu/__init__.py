"""What gpu_steps.py and gpu_kernels.py share, and the runners of their workloads."""
