"""The command line: commands, options and all rendering."""
