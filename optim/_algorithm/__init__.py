"""The mathematics: functions of batches of blocks, independent of storage, execution and ranks."""
