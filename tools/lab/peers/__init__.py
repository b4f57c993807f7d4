"""What bpsr is measured against."""
