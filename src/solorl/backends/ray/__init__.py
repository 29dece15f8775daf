"""The backend that shards each step over Ray actors, each of which holds the local engine."""
