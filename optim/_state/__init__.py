"""Where state is stored: how parameters are divided into blocks, and blocks are grouped into buckets."""
