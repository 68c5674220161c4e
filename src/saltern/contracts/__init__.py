"""The values and protocols that the layers share. Imports nothing else of ours."""
