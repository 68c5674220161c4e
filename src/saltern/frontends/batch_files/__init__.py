"""OpenAI batch files: requests in, through the HTTP routes without a port, and results out."""
