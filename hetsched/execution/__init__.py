"""Takes tasks from submission to their end: order, device queues and completions."""
