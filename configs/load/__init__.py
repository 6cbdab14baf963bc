"""From a fleet file or a recipe's name to a fleet."""
