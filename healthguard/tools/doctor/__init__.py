"""`doctor`: finds what would keep a configuration from guarding its fleet. It changes nothing."""
