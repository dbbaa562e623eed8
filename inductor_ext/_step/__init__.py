"""`compile_step`: tracing, symbolic sizes and alias checks."""
