"""One file per command. Each imports the library only when it runs, which keeps help and completion quick."""
