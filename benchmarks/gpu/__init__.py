"""Everything that needs a GPU, as `python -m benchmarks.gpu`."""
