"""`policy extract`: turns a part of a recording into a policy test."""
