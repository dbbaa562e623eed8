"""Custom operators and their kernels. Passes import these modules, never the reverse."""
