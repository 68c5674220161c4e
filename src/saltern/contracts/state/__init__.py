"""The board, on which the processes of one server share their state, and each part of it."""
