"""The `harness` command. Each group has a file or a folder. They share `common/`, and `render/` makes their output."""
