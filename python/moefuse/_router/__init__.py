"""The router's operators and its auxiliary losses."""
