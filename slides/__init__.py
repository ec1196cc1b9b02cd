"""Whole slides: reading, tissue, features, ABMIL's runs, and maps."""
