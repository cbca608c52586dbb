"""The only code that imports other model libraries."""
