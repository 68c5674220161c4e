"""The prefix cache's second level: a folder that outlives the engine."""
