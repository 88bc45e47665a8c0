"""One file per command. They import the library only when they run, so that --help is quick."""
