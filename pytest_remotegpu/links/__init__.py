"""Links move the journal. They are the only place where transports differ."""
