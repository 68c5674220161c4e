"""What the measuring commands share: options, servers, streams, tables and results."""
