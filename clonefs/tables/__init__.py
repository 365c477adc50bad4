"""The rules of tables: history, clones, publishing, cost, collection and recovery."""
