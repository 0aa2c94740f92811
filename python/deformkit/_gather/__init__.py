"""Aggregation and attention, which both gather a weighted sum of samples for each query."""
