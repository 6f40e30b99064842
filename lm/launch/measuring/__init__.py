"""Choosing a setting by trials."""
