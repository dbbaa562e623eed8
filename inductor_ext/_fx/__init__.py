"""Analysis and construction of FX graphs, shared by the passes."""
