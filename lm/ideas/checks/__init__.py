"""Trying ideas on made-up tokens, before they train."""
