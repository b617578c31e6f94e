"""What the CPU benchmarks share: inputs, model shapes and worker processes."""
