"""From queries to recommendations, in three batched stages: criteria, aggregate and rank."""
