"""`healthguard policy review`: how each rule has fared in the stored history."""
