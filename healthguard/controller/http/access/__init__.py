"""Who gets in: TLS, the proof of who asks, what each may do, and the record of it."""
