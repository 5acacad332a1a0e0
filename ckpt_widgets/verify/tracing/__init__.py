"""Recording a pass at the level of operators, in the same terms for every framework."""
