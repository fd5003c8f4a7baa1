"""The benchmark harness: cases, contenders, measurement and reports."""
