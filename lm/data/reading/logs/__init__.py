"""Logs with one message to a row or line, and the exports of chat programs, read as conversations."""
