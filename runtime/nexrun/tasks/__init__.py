"""What users declare: the fluent builder, and the tasks that it makes."""
