"""From files to records, and from records to documents and turns."""
