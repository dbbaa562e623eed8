"""The state format of each optimizer. The classes implement `Layout` in `_state/group.py`."""
