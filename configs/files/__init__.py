"""Reading a file as people save it, and naming the line of each mistake."""
