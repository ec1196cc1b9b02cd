"""Output directories, and the format of runs and studies in them."""
