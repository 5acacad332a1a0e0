"""The parts of a rule line: fields, patterns, templates and expressions."""
