"""Streaming DiLoCo: arXiv 2311.08105 and 2501.18512."""
