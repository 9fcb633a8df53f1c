"""The objective function: its terms, their weights, and their discretisations."""
