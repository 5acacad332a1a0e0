"""Stand-ins for other libraries' classes. The only place that imports paddle, and only on use."""
