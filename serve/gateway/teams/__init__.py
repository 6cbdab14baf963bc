"""What each key may use, and what it has used."""
