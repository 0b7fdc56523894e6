"""The command line: it reads files, calls the public API and writes reports."""
