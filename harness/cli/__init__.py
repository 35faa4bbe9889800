"""The `harness` command. Each group of commands has a file or a folder, and `render/` makes their output."""
