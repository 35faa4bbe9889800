"""The kinds of file that other tools' checkpoints are made of. These readers run no code and load no tensor."""
