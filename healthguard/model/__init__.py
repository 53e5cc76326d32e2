"""The values that every layer shares: reports, signals, events, findings and intents."""
