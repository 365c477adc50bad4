"""Any table as a read-only Delta table, with a log that is made up from its versions."""
