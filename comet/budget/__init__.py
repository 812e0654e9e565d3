"""`budget=`: queues the planner's actions until their bytes are needed."""
