"""What a call decides before it launches: precision, slabs, chunks and schedule."""
