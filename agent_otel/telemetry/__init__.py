"""Attribute names, content policy, metrics, cost and export."""
