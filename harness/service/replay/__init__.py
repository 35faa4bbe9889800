"""`harness trial replay`: plans a rerun of part of a trial, makes it in a throwaway home, and judges it."""
