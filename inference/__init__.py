"""What eval.py, embed.py and export.py do with a saved run."""
