"""How a step runs: the executors, and what they need to move blocks and to compile functions."""
