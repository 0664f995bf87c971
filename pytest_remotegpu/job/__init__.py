"""Everything that is settled before a machine is rented."""
