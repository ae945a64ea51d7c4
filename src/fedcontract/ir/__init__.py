"""The intermediate representation: nodes, type rules, a printer and the file format."""
