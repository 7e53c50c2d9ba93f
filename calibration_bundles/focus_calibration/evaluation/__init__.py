"""Ask a model a benchmark's questions, with the method and without."""
