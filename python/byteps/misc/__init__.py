"""BytePS's helpers for particular models."""
