"""What a cloud says of its law: numbers worth passing to `record`."""
