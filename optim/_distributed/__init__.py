"""Which rank updates each block, and how ranks exchange the results."""
