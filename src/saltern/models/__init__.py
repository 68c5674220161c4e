"""Model families, each written once against `Ops`."""
