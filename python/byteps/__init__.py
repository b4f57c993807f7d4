"""BytePS's names for bpsr, so that its scripts run unchanged."""
