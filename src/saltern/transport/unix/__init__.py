"""The Unix socket between a frontend and its engine."""
