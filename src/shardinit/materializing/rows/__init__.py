"""Update rows of tables that have values."""
