"""Frozen descriptions, without torch: the model as blocks, its parameters, the layout, buckets and schedules."""
