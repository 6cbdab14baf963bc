"""Each command's options, a file a command. `cluster/cli.py` lists them."""
