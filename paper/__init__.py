"""The paper's evaluation: protocols, jobs, its data, its baselines and its published figures."""
