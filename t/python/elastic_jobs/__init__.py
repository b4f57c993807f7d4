"""The ranks of test_elastic.py."""
