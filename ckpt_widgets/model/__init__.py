"""What is known about models, with one answer to each question."""
