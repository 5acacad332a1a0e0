"""The rule language: syntax tree, parser, printer and ops."""
