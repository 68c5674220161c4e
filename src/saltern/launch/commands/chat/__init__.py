"""`saltern chat`: a conversation in the terminal."""
