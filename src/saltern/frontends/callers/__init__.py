"""Who is calling: keys, and the file of tenants."""
