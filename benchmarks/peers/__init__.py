"""Builds, installs and drives the programs that saltern is compared with."""
