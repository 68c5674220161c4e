"""A worker of NVIDIA Dynamo. Its frontend templates, tokenizes, routes and detokenizes."""
