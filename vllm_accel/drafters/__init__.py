"""What proposes tokens: the lean drafter, lookup, and the growing of trees."""
