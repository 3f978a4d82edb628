"""Readers and writers for tensor files, tables and JSON documents."""
