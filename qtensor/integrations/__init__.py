"""One thin module for each host library. Importing one imports its host, so none is imported here."""
