"""The gallery's database: backends, transactions, schema, migrations and row access."""
